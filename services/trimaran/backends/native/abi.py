"""include/trimaran.h in ctypes, and the opening of a library that follows it."""

import ctypes
import struct
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

from trimaran.backends.native import native_include_dir

ABI_VERSION = 1
MAX_RANK = 16
ERROR_BYTES = 1024
OK, INVALID, FAILED, BROKEN = range(4)

_ELF64_MAGIC = b"\x7fELF\x02\x01"
_ELF64_SECTION_TABLE = struct.Struct("<40xQ10xHH")  # its offset, the size of an entry, and their count


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("datatype", c_int32),
        ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("data", c_void_p),
        ("size_bytes", c_size_t),
    )


class Parameter(ctypes.Structure):
    _fields_ = (("key", c_char_p), ("value", c_char_p))


class Setup(ctypes.Structure):
    _fields_ = (
        ("model_name", c_char_p),
        ("instance_name", c_char_p),
        ("version_folder", c_char_p),
        ("config_json", c_char_p),
        ("parameters", POINTER(Parameter)),
        ("parameter_count", c_size_t),
        ("threads", c_int32),
        ("gpu", c_int32),
    )


_FUNCTIONS = {
    "trimaran_abi_version": (c_uint32, ()),
    "trimaran_create": (c_int32, (POINTER(Setup), POINTER(c_void_p), c_char_p)),
    "trimaran_execute": (c_int32, (c_void_p, POINTER(Tensor), c_size_t, POINTER(Tensor), c_size_t, c_char_p)),
    "trimaran_destroy": (None, (c_void_p,)),
}


def open_library(path: Path) -> ctypes.CDLL:
    """Raises OSError with the cause."""
    if _is_cut_short(path):  # the loader would map it all the same, and crash on the missing part
        raise OSError("the file is cut short: copy it again")
    library = ctypes.CDLL(str(path))
    header = native_include_dir() / "trimaran.h"
    for name, (result, arguments) in _FUNCTIONS.items():
        if (function := getattr(library, name, None)) is None:
            raise OSError(f"it does not export {name}: include {header}, and define the three functions at its end")
        function.restype, function.argtypes = result, arguments
        if name == "trimaran_abi_version" and (version := function()) != ABI_VERSION:
            raise OSError(
                f"it was built for version {version} of the native interface, and this server has version "
                f"{ABI_VERSION}: compile it again with {header}"
            )
    return library


def _is_cut_short(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_ELF64_SECTION_TABLE.size)
    if not start.startswith(_ELF64_MAGIC) or len(start) < _ELF64_SECTION_TABLE.size:
        return False  # the loader says what is wrong
    offset, entry_bytes, count = _ELF64_SECTION_TABLE.unpack(start)
    return bool(path.stat().st_size < offset + entry_bytes * count)
