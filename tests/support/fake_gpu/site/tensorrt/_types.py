"""The enums and small classes of the fake TensorRT."""

from enum import Enum


class DataType(Enum):
    FLOAT = 0
    HALF = 1
    INT8 = 2
    INT32 = 3
    BOOL = 4
    UINT8 = 5
    FP8 = 6
    BF16 = 7
    INT64 = 8


class TensorIOMode(Enum):
    INPUT = 1
    OUTPUT = 2


class TensorLocation(Enum):
    DEVICE = 0
    HOST = 1


class TensorFormat(Enum):
    LINEAR = 0
    CHW32 = 5


class ExecutionContextAllocationStrategy(Enum):
    USER_MANAGED = 2


class Dims:
    """Like the real one, it is a sequence but no tuple."""

    def __init__(self, sizes):
        self._sizes = tuple(sizes)

    def __len__(self):
        return len(self._sizes)

    def __getitem__(self, index):
        return self._sizes[index]


class ILogger:
    class Severity(Enum):
        ERROR = 1
        WARNING = 2

    def __init__(self):
        self._is_initialised = True

    def log(self, severity, msg):
        raise NotImplementedError


class IOutputAllocator:
    def __init__(self):
        self._is_initialised = True
