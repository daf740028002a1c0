"""Between numpy's arrays and PyTorch's tensors. Each way copies, so a model may edit or keep what it has."""

import warnings

import torch

from trimaran.backends.pytorch.program import Value
from trimaran.model.datatypes import numpy_dtype
from trimaran.model.errors import invalid
from trimaran.model.tensor import Array

DATATYPES = {
    torch.bool: "BOOL",
    torch.uint8: "UINT8",
    torch.uint16: "UINT16",
    torch.uint32: "UINT32",
    torch.uint64: "UINT64",
    torch.int8: "INT8",
    torch.int16: "INT16",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.float16: "FP16",
    torch.bfloat16: "BF16",
    torch.float32: "FP32",
    torch.float64: "FP64",
}
DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}

warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)  # it is only copied from


def to_torch(name: str, array: Array, device: torch.device) -> Value:
    if array.dtype.hasobject:
        try:
            return [string.decode() for string in array.flat]
        except UnicodeDecodeError as error:
            raise invalid(f"input '{name}' must hold UTF-8 text, as every PyTorch string does: {error}") from None
    if array.dtype.kind == "V":  # bfloat16, which numpy itself lacks
        return torch.from_numpy(array.view("int16")).to(device, copy=True).view(torch.bfloat16)
    return torch.from_numpy(array).to(device, copy=True)


def to_numpy(tensor: torch.Tensor, dtype: torch.dtype) -> Array:
    tensor = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype("BF16"))
    return tensor.numpy()
