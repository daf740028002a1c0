"""`trimaran serve`: the whole mesh on one machine."""

import argparse
import errno
import fcntl
import logging
import os
import shutil
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from trimaran.cli.flags import add_arguments, server_options
from trimaran.cli.lifeline import run_guarded
from trimaran.cli.supervisor import Supervisor
from trimaran.model.errors import invalid
from trimaran.model.options import Listener, ServerOptions
from trimaran.telemetry.logs import Logs

__all__ = ["add_arguments", "run"]

logger = logging.getLogger(__name__)

# The path of a Unix socket holds 107 bytes, and Ray's lie deep.
_LONGEST_TEMP_DIR = 16


def run(arguments: argparse.Namespace) -> int:
    _fill_standard_descriptors()
    options, warnings = server_options(arguments)
    options = _start_logging(options)
    for warning in warnings:
        logger.warning("%s", warning)

    listeners = {
        "http_listener": _listen("http", options.http_listener),
        "grpc_listener": _listen("grpc", options.grpc_listener, keep=options.grpc.transport != "grpcio"),
        "metrics_listener": _listen("metrics", options.metrics_listener),
    }
    run_dir = _make_run_dir()
    options = replace(options, run_dir=run_dir, **listeners)
    status = run_guarded(
        lambda lifeline: Supervisor(options, lifeline).run(),
        clean_up=lambda: shutil.rmtree(run_dir, ignore_errors=True),
        handed_over=options.listening_descriptors,
    )
    if status and options.log.log_file:
        print(f"error: the server has stopped; its log is in '{options.log.log_file}'", file=sys.stderr)
    return status


def _fill_standard_descriptors() -> None:
    """If one is closed, a listening socket would take its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _start_logging(options: ServerOptions) -> ServerOptions:
    if options.log.log_file:
        options = replace(options, log=replace(options.log, log_file=str(Path(options.log.log_file).absolute())))
    try:
        Logs("supervisor", options.log)
    except OSError as error:
        raise invalid(f"--log-file: cannot write to '{options.log.log_file}': {error.strerror}") from None
    return options


def _listen(service: str, listener: Listener | None, *, keep: bool = True) -> Listener | None:
    """While we hold the socket, clients wait out a restart of the gateway. grpcio can only bind one of its own."""
    if listener is None:
        return None
    address = listener.address.strip("[]")
    is_ipv6 = ":" in address
    try:
        with socket.create_server(
            (address, listener.port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            backlog=socket.SOMAXCONN,
            reuse_port=listener.reuse_port,
            dualstack_ipv6=is_ipv6 and socket.has_dualstack_ipv6(),
        ) as bound:
            port = bound.getsockname()[1]
            return replace(listener, address=address, port=port, descriptor=bound.detach() if keep else -1)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        flag = "port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "address"
        raise invalid(f"cannot listen on {listener}: {cause}; choose another with --{service}-{flag}") from None


def _make_run_dir() -> str:
    parents = [os.path.realpath(os.environ.get("TMPDIR") or "/tmp"), "/tmp"]
    if len(os.fsencode(parents[0])) > _LONGEST_TEMP_DIR:
        parents.reverse()
    for parent in (*parents, "/var/tmp"):
        with suppress(OSError):
            run_dir = tempfile.mkdtemp(prefix="trimaran-", dir=parent)
            break
    else:
        raise invalid("cannot make a temporary folder; set TMPDIR to a writable one with a short path")
    # systemd clears old files out of /tmp, except from a folder that is locked. The lock lasts as long as we do.
    with suppress(OSError):
        fcntl.flock(os.open(run_dir, os.O_RDONLY), fcntl.LOCK_SH)
    return run_dir
