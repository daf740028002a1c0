"""Between numpy's arrays and PyTorch's tensors. Each way copies, so a model may edit or keep what it has."""

import warnings

import torch

from trimaran.backends.batched import decode_strings
from trimaran.backends.pytorch.program import Value
from trimaran.model.datatypes import ELEMENT_BYTES, numpy_dtype
from trimaran.model.tensor import Array

# PyTorch calls each type what numpy does.
DTYPES: dict[str, torch.dtype] = {
    datatype: getattr(torch, numpy_dtype(datatype).name) for datatype in ELEMENT_BYTES if datatype != "BYTES"
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}

warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)  # it is only copied from


def to_torch(name: str, array: Array, device: torch.device) -> Value:
    if array.dtype.hasobject:
        return decode_strings(name, array, "PyTorch")
    if array.dtype.kind == "V":  # bfloat16, which numpy itself lacks
        return torch.from_numpy(array.view("int16")).to(device, copy=True).view(torch.bfloat16)
    return torch.from_numpy(array).to(device, copy=True)


def to_numpy(tensor: torch.Tensor, dtype: torch.dtype) -> Array:
    tensor = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype("BF16"))
    return tensor.numpy()
