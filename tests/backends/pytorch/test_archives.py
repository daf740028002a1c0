"""torch.export programs and AOTInductor packages. Compiling is slow, so one package serves every test."""

import re
import shutil
import zipfile

import numpy as np
import pytest
import torch
from tritonclient.utils import InferenceServerException

from tests.backends.contract.client import Client, assert_same
from tests.backends.onnx_models import execute
from tests.backends.pytorch.torch_models import complete, file_in, load, save_compiled, save_export, tensors
from tests.support.server import Server
from trimaran.backends import ServingError

pytestmark = pytest.mark.slow


class Nested(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, x, options, *, count):
        return {"z": x * self.weight - options["shift"], "pair": (x + 1, count * 2)}


def config(inputs="INPUT__0 INPUT__1 INPUT__2", outputs="OUTPUT__0 OUTPUT__2", rows=8, count_as=("3", "INT32")):
    *floats, count = inputs.split()
    z, doubled = outputs.split()
    return (
        f"max_batch_size: {rows}\n"
        + tensors("input", " ".join(floats), "-1")
        + tensors("input", count, *count_as)
        + tensors("output", z, "-1")
        + tensors("output", doubled, "3", "INT32")
    )


def sample(rows, length):
    """Inputs, and PyTorch's own answers."""
    x, shift = torch.randn(2, rows, length)
    count = torch.arange(rows * 3, dtype=torch.int32).view(rows, 3)
    result = Nested()(x, {"shift": shift}, count=count)
    return [x.numpy(), shift.numpy(), count.numpy()], [result["z"].detach().numpy(), result["pair"][1].numpy()]


def named(names, arrays):
    return dict(zip(names.split(), arrays, strict=True))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    batch, length = torch.export.Dim("batch", max=8), torch.export.Dim("length", max=100)
    args = torch.ones(2, 5), {"shift": torch.ones(2, 5)}
    shapes = {"x": (batch, length), "options": {"shift": (batch, length)}, "count": {0: batch}}
    options = {"kwargs": {"count": torch.ones(2, 3, dtype=torch.int32)}, "dynamic_shapes": shapes}
    repository = tmp_path_factory.mktemp("repository")
    save_export(repository / "exported", Nested(), *args, **options)
    save_compiled(repository / "compiled", Nested(), *args, **options)
    return repository


def save_edited(folders, folder, pattern, replacement):
    """The real package, with its description edited."""
    with (
        zipfile.ZipFile(folders / "compiled/1/model.pt2") as real,
        zipfile.ZipFile(file_in(folder, "model.pt2"), "w") as edited,
    ):
        for name in real.namelist():
            edited.writestr(name, re.sub(pattern, replacement, real.read(name)))


both_forms = pytest.mark.parametrize("form", ["exported", "compiled"])


@both_forms
@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ("INPUT__0 INPUT__1 INPUT__2", "OUTPUT__0 OUTPUT__2"),
        ("ARGS[0] ARGS[1][shift] KWARGS[count]", "RESULT[z] RESULT[pair][1]"),
    ],
)
def test_tritons_names_at_every_size(folders, form, inputs, outputs):
    backend = load(folders / form, config(inputs, outputs))
    for rows, length in ((1, 1), (3, 7), (8, 100)):
        arrays, expected = sample(rows, length)
        assert_same(execute(backend, named(inputs, arrays))[0], named(outputs, expected))


@both_forms
@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"rows": 9}, "exported for batches of at most 8, but max_batch_size is 9"),
        ({"count_as": ("3", "INT8")}, "expects datatype TYPE_INT8 for input 'INPUT__2', model provides TYPE_INT32"),
        ({"count_as": ("2", "INT32")}, r"model expects 2 dimensions \(shape \[-1,3\]\)"),
        ({"outputs": "z RESULT[pear][1]"}, r"unexpected inference output 'RESULT\[pear\]\[1\]'"),
    ],
)
def test_a_config_that_disagrees_is_refused(folders, form, changes, problem):
    with pytest.raises(ServingError, match=problem):
        load(folders / form, config(**changes))


@both_forms
def test_an_input_that_only_the_config_calls_optional(folders, form):
    backend = load(folders / form, config().replace('"INPUT__2"', '"INPUT__2" optional: true'))
    with pytest.raises(ServingError, match="input 'INPUT__2' must be sent"):
        execute(backend, named("INPUT__0 INPUT__1", sample(1, 3)[0][:2]))


def test_an_export_completes_its_config(folders):
    completed = complete(folders / "exported")
    assert completed["max_batch_size"] == 4
    assert [(each["name"], each["dims"]) for each in completed["input"] + completed["output"]] == [
        *[("x", [-1]), ("shift", [-1]), ("count", [3])],
        *[("z", [-1]), ("OUTPUT__1", [-1]), ("OUTPUT__2", [3])],
    ]


def test_an_output_whose_length_depends_on_the_data_is_not_cut_by_rows(tmp_path):
    class Hits(torch.nn.Module):
        def forward(self, x):
            return x[x > 0]

    save_export(tmp_path, Hits(), torch.ones(2, 4), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert complete(tmp_path)["max_batch_size"] == 0
    assert execute(load(tmp_path), {"x": np.float32([[7, 0, 8, 0]])})[0]["OUTPUT__0"].tolist() == [7, 8]


def test_an_export_with_fixed_shapes_a_scalar_and_a_constant_runs_unbatched(tmp_path):
    class Power(torch.nn.Module):
        def forward(self, exponent, x):
            return (x**exponent).sum()

    save_export(tmp_path, Power(), 3, torch.ones(2))
    assert complete(tmp_path)["max_batch_size"] == 0
    assert execute(load(tmp_path), {"x": np.float32([1, 2])})[0]["OUTPUT__0"].item() == 9


def test_precision_applies_to_an_export_and_not_to_a_package(folders, tmp_path):
    layer, x = torch.nn.Linear(2, 2), torch.randn(1, 2)
    save_export(tmp_path, layer, x)
    [result] = execute(load(tmp_path, precision="bf16"), {"input": x.numpy()})
    assert result["OUTPUT__0"].tolist() == layer.bfloat16()(x.bfloat16()).tolist()
    with pytest.raises(ServingError, match="precision was fixed when it was compiled"):
        load(folders / "compiled", config(), precision="bf16")


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (b'"INVALID_VEC_ISA"', b'"AVX512 AVX512_VNNI"', "compiled for AVX512, which this CPU lacks"),
        (b"if (1 != arg1_1_stride[1])", b"if (8 != arg1_1_stride[1])", "not contiguous"),
    ],
)
def test_a_package_that_would_crash_or_mislead_is_refused(folders, tmp_path, monkeypatch, old, new, problem):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    save_edited(folders, tmp_path, re.escape(old), new)
    with pytest.raises(ServingError, match=problem):
        load(tmp_path, config())


@pytest.mark.parametrize(
    ("written", "right", "wrong"),
    [
        (rb"1L + \2", 4, {3: "be 4, to suit"}),
        (rb"2L*\2", 6, {4: "be 6, to suit", 7: r"be 2 \* n \+0"}),
        (rb"(-1L) + 2L*\2", 5, {3: "be 5, to suit", 4: r"be 2 \* n -1"}),
    ],
)
def test_a_dimension_derived_from_another_is_checked(folders, tmp_path, written, right, wrong):
    """These are how the compiler writes length + 1, 2 * length and 2 * length - 1."""
    save_edited(folders, tmp_path, rb"(assert_size_stride\(arg2_1, {s\d+, )(s\d+)", rb"\g<1>" + written)
    backend, ((x, _, count), _) = load(tmp_path, config()), sample(1, 3)

    def run(length):
        return execute(backend, named("INPUT__0 INPUT__1 INPUT__2", (x, np.zeros((1, length), np.float32), count)))[0]

    assert run(right)["OUTPUT__0"].tolist() == (x / 2).tolist()
    for length, need in wrong.items():
        with pytest.raises(ServingError, match=need):
            run(length)


def test_a_served_package_gets_no_input_that_it_would_read_beyond(folders, tmp_path):
    shutil.copytree(folders / "compiled", tmp_path / "m")
    (tmp_path / "m/config.pbtxt").write_text(
        'platform: "torch_aoti" instance_group { kind: KIND_CPU }\n' + config(count_as=("-1", "INT32"))
    )
    (x, shift, count), expected = sample(1, 50)
    names = "INPUT__0 INPUT__1 INPUT__2"
    with Server(tmp_path) as server, Client(server.grpc_url) as client:
        for arrays, problem in [
            ((x, shift[:, :2], count), r"'INPUT__1' has shape \[1,2\], .* dimension 1 to be 50"),
            ((x, shift, count[:, :1]), r"'INPUT__2' has shape \[1,1\], .* at least 3"),
            (sample(1, 101)[0], "at most 100"),
        ]:
            with pytest.raises(InferenceServerException, match=problem):
                client.run("m", named(names, arrays))
        assert_same(client.run("m", named(names, (x, shift, count))), named("OUTPUT__0 OUTPUT__2", expected))
