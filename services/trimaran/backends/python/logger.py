"""A model's messages go to the server's log, through the standard logger `trimaran.model`."""

import logging
from enum import IntEnum
from typing import Final

from trimaran.backends.python import arguments
from trimaran.backends.python.errors import wrong_type

logger = logging.getLogger("trimaran.model")


class LogLevel(IntEnum):
    INFO = 0
    WARNING = 1
    ERROR = 2
    VERBOSE = 3


_LOGGING_LEVELS = {
    LogLevel.INFO: logging.INFO,
    LogLevel.WARNING: logging.WARNING,
    LogLevel.ERROR: logging.ERROR,
    LogLevel.VERBOSE: logging.DEBUG,
}


def _write(message: str, level: LogLevel) -> None:
    if not isinstance(level, LogLevel):
        raise wrong_type("a log level", "a constant such as Logger.INFO", level)
    logger.log(_LOGGING_LEVELS[level], "%s", arguments.text("a log message", message), stacklevel=3)


class Logger:
    INFO: Final = LogLevel.INFO
    WARNING: Final = LogLevel.WARNING
    ERROR: Final = LogLevel.ERROR
    VERBOSE: Final = LogLevel.VERBOSE

    @staticmethod
    def log(message: str, level: LogLevel = INFO) -> None:
        _write(message, level)

    @staticmethod
    def log_info(message: str) -> None:
        _write(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        _write(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        _write(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        _write(message, Logger.VERBOSE)

    LogLevel: Final = LogLevel
