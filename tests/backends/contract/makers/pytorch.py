import torch

from tests.backends.contract.standard import WEIGHT
from trimaran.model.datatypes import numpy_dtype


class Standard(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(WEIGHT))

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        rows = inputs["A"].shape[0]
        outputs = {
            "MIX": torch.tanh(inputs["A"] * self.weight + inputs["B"]),
            "ROWS": torch.full((rows, 1), rows, dtype=torch.int32),
        }
        for name, tensor in inputs.items():
            if name.startswith("IN_"):
                outputs[name.replace("IN_", "OUT_")] = torch.cat((tensor[:, 1:], tensor[:, :1]), dim=1)
        return outputs


def _tensors(arrays):
    return {
        name: torch.tensor(array.view("int16")).view(torch.bfloat16) if name == "IN_BF16" else torch.tensor(array)
        for name, array in arrays.items()
    }


@torch.no_grad()
def _run_eagerly(inputs):
    return {
        name: tensor.view(torch.int16).numpy().view(numpy_dtype("BF16")) if name == "OUT_BF16" else tensor.numpy()
        for name, tensor in Standard()(_tensors(inputs)).items()
    }


def torchscript(form, folder):
    torch.jit.save(torch.jit.script(Standard()), folder / "model.pt")
    return _run_eagerly


def torch_export(form, folder):
    example = _tensors(form.samples(form)[0])
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length")
    shapes = {name: {0: batch} if name.startswith("IN_") else {0: batch, 1: length} for name in example}
    torch.export.save(torch.export.export(Standard(), (example,), dynamic_shapes=(shapes,)), folder / "model.pt2")
    return _run_eagerly
