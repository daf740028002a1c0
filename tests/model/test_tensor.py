import numpy as np
import pytest

from trimaran.model.datatypes import ELEMENT_BYTES, numpy_dtype
from trimaran.model.signature import check_byte_size
from trimaran.model.tensor import (
    BULK_BYTES,
    Tensor,
    from_array,
    pack_strings,
    payload,
    payload_slice,
    to_array,
    unpack_strings,
)

VIEWS = {
    "contiguous": lambda array: array,
    "transposed": lambda array: array.T,
    "strided": lambda array: array[::2, ::2],
    "reversed": lambda array: array[::-1],
    "a column": lambda array: array[:, 1],
    "flat and strided": lambda array: array.ravel()[::2],
    "broadcast": lambda array: np.broadcast_to(array[0, 1], array.shape),
    "empty": lambda array: array[:0],
    "no dimensions": lambda array: array[0, 1, ...],
}


@pytest.mark.parametrize("rows", [4, BULK_BYTES])
@pytest.mark.parametrize("datatype", sorted(set(ELEMENT_BYTES) - {"BYTES"}))
def test_any_view_of_numbers_comes_back_equal(datatype, rows):
    whole = (np.arange(rows * 4) % 7).astype(numpy_dtype(datatype)).reshape(rows, 4)
    for name, view in VIEWS.items():
        array = view(whole)
        tensor = from_array("t", array)
        assert (tensor.datatype, tensor.shape, bytes(tensor.data)) == (datatype, array.shape, array.tobytes()), name
        assert isinstance(tensor.data, bytes) == (array.nbytes < BULK_BYTES), name
        assert memoryview(tensor.data).c_contiguous, name
        back = to_array(tensor)
        assert back.dtype == array.dtype and back.flags.writeable and np.array_equal(back, array), name


@pytest.mark.parametrize("count", [1, BULK_BYTES])
def test_big_endian_numbers_travel_little_endian(count):
    tensor = from_array("t", np.full(count, 258, ">u2"))
    assert (tensor.datatype, bytes(tensor.data)) == ("UINT16", b"\2\1" * count)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("size", [2, 200])
@pytest.mark.parametrize("subclass", [np.matrix, np.ma.masked_array])
def test_a_subclass_of_array_travels_like_an_array(subclass, size):
    array = np.arange(size * size, dtype=np.int32).reshape(size, size)
    tensor = from_array("t", subclass(array))
    check_byte_size(tensor, "model")
    assert np.array_equal(to_array(tensor), array)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array([[b"a\0", b""], [b"\xff", b"bc"]], object).T, [[b"a\0", b"\xff"], [b"", b"bc"]]),
        (np.array(["\u00e9", 12], object), [b"\xc3\xa9", b"12"]),
        (np.array([b"a", b"bcd"]), [b"a", b"bcd"]),
        (np.array(["a", "\u00e9"]), [b"a", b"\xc3\xa9"]),
        (np.array(b"alone", object), b"alone"),
        (np.empty((2, 0), object), [[], []]),
        (np.array([b"x" * BULK_BYTES, b"y"], object), [b"x" * BULK_BYTES, b"y"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_strings(array, expected):
    tensor = from_array("t", array)
    check_byte_size(tensor, "model")
    back = to_array(tensor)
    assert (tensor.datatype, back.dtype, back.tolist()) == ("BYTES", object, expected)


def test_the_layout_of_strings():
    assert pack_strings([b"ab", b""]) == b"\2\0\0\0ab\0\0\0\0"
    assert unpack_strings(b"\2\0\0\0ab\0\0\0\0") == [b"ab", b""]


@pytest.mark.parametrize("dtype", [np.complex64, "datetime64[s]", "i4,i4", np.longdouble])
def test_other_types_are_refused_by_name(dtype):
    with pytest.raises(TypeError, match="is not a tensor data type; use one of BOOL"):
        from_array("t", np.zeros(1, dtype))


def test_only_a_writable_bulk_payload_is_shared_with_its_array():
    array = np.zeros(BULK_BYTES, np.uint8)
    assert np.shares_memory(to_array(from_array("t", array)), array)
    for size_bytes in (1, BULK_BYTES):
        tensor = Tensor("t", "UINT8", (size_bytes,), payload(bytes(size_bytes)))
        to_array(tensor)[:] = 1
        assert not any(tensor.data)


@pytest.mark.parametrize("size_bytes", [0, BULK_BYTES - 1, BULK_BYTES])
def test_a_payload_is_bulk_from_a_size_on(size_bytes):
    data = bytes(range(256)) * 200
    for made in (payload(data[3 : 3 + size_bytes]), payload_slice(data, 3, size_bytes)):
        assert bytes(made) == data[3 : 3 + size_bytes]
        assert isinstance(made, np.ndarray) == (size_bytes >= BULK_BYTES)
