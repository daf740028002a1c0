"""Which instances a config asks for, and where they go. The GPUs here are only numbers."""

import pytest

from tests.control.config.models import PLAIN, X, Y, assert_says, ensemble, load, python_model, refusal, step, write
from trimaran.control.gpu_pool import CONTEXT_BYTES, instance_bytes
from trimaran.control.placement import Demand, Room, check_load_limit, choose_gpus, wanted_instances
from trimaran.control.repository import ReadOptions, read_model
from trimaran.model.errors import ServingError

MIB = 1 << 20
ENGINES_BY_GPU = """backend: "tensorrt"
cc_model_filenames [{ key: "7.5" value: "a.plan" }, { key: "8.0" value: "b.plan" }]"""


def room(free_mib, promised_mib=0, load_limit=1):
    return Room("T4", 1000 * MIB, free_mib * MIB, promised_mib * MIB, load_limit)


def wanted(folder, groups, settings=""):
    options = ReadOptions(gpu_ids=(0, 2))
    source = read_model(python_model(folder / "m", PLAIN + groups, {"trimaran.yaml": settings}), options)
    return [(each.name, each.kind, each.device_ids) for each in wanted_instances(source, options)]


def test_count_is_for_each_gpu(tmp_path):
    groups = "instance_group [{ count: 2 kind: KIND_GPU }, { kind: KIND_CPU }, { gpus: 2 }, { kind: KIND_MODEL }]"
    assert wanted(tmp_path, groups) == [
        *[(name, "GPU", (gpu,)) for name in ("m_0_0", "m_0_1") for gpu in (0, 2)],
        ("m_1_0", "CPU", (0,)),
        ("m_2_0", "GPU", (2,)),
        ("m_3_0", "MODEL", (0,)),
    ]


def test_a_total_leaves_the_choice_open(tmp_path):
    found = wanted(tmp_path, "instance_group [{ count: 9 }, { kind: KIND_CPU }]", "gpu: {instances: 3}")
    assert found == [*[(f"m_0_{number}", "GPU", (0, 2)) for number in range(3)], ("m_1_0", "CPU", (0,))]


@pytest.mark.parametrize(
    ("rooms", "count", "expected"),
    [
        ([room(400), room(900)], 1, [1]),
        ([room(400), room(900)], 2, [1, 0]),
        ([room(400), room(900)], 4, [1, 0, 1, 1]),
        ([room(299), room(600)], 2, [1, 1]),
        ([room(400), room(900, promised_mib=501)], 1, [0]),
        ([room(400), room(900, load_limit=0.3)], 1, [0]),
    ],
)
def test_instances_spread_over_the_gpus_with_room(rooms, count, expected):
    assert choose_gpus([Demand((0, 1), 300 * MIB)] * count, dict(enumerate(rooms))) == expected


def test_a_gpu_that_reports_no_memory_takes_anything():
    assert choose_gpus([Demand((3,), 1 << 50)], {}) == [3]


def test_a_refusal_has_the_numbers_of_the_gpu_that_is_short():
    demands = [Demand((gpu,), 300 * MIB) for gpu in (0, 1)] * 3
    with pytest.raises(ServingError) as caught:
        choose_gpus(demands, {0: room(1000), 1: room(950, promised_mib=100)})
    assert caught.value.message.startswith(
        "not enough GPU memory: its 3 new instances need at least 900 MiB, but GPU 1 (T4) has 950 MiB free of "
        "1,000 MiB, with 100 MiB promised to loads in progress; unload a model"
    )


def test_the_load_limit_counts_all_that_is_used():
    check_load_limit(0, room(200, load_limit=0.8))
    with pytest.raises(ServingError, match=r"memory limit set for GPU 0 has exceeded.* lets loads fill 800 MiB"):
        check_load_limit(0, room(199, load_limit=0.8))
    with pytest.raises(ServingError, match="memory limit set for GPU 0 has exceeded"):
        choose_gpus([Demand((0,), 0)], {0: room(199, load_limit=0.8)})


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"1/model.plan": b"." * 1000, "1/other.plan": b"." * 500}, CONTEXT_BYTES + 1000),
        ({"1/model.savedmodel/graph": b"." * 10, "1/model.savedmodel/variables/a": b"." * 20}, CONTEXT_BYTES + 30),
        ({"1/model.plan": b".", "trimaran.yaml": "gpu: {memory_bytes: 7}"}, 7),
        ({"1/a.plan": b"..", "1/b.plan": b"...", "config.pbtxt": ENGINES_BY_GPU}, CONTEXT_BYTES + 2),
        ({"1/model.py": "# a long file"}, 0),
    ],
)
def test_the_estimate_of_an_instance(tmp_path, files, expected):
    assert instance_bytes(read_model(write(tmp_path / "m", files), ReadOptions(gpu_ids=(0,))), 1) == expected


def engine(folder, groups=""):
    return write(folder / "m", {"config.pbtxt": f'backend: "tensorrt" {X} {Y}\n{groups}', "1/model.plan": "."})


@pytest.mark.parametrize(
    ("groups", "options", "field", "phrase"),
    [
        ("instance_group {}", {}, "kind", "runs on GPUs only, but no GPUs are available"),
        ("instance_group { kind: KIND_GPU }", {"gpu_models_on_cpu": True}, "kind", "runs on GPUs only"),
        ("instance_group { kind: KIND_CPU }", {"gpu_ids": (0,)}, "kind", "change it to KIND_GPU"),
        ('instance_group { profile: "fast" }', {"gpu_ids": (0,)}, "profile", "invalid profile 'fast'"),
        ("instance_group { gpus: [0, 0] }", {"gpu_ids": (0,)}, "gpus", "lists a GPU twice"),
    ],
)
def test_what_an_engine_cannot_have(tmp_path, groups, options, field, phrase):
    assert_says(refusal(engine(tmp_path, groups), **options), f"m/config.pbtxt:2: instance_group[0].{field}", phrase)


def test_an_engine_has_profiles_and_shape_tensors(tmp_path):
    more = (
        'instance_group { profile: ["0", "2"] } input { name: "S" data_type: TYPE_INT32 dims: 2 is_shape_tensor: true }'
    )
    (group,) = load(engine(tmp_path, more), gpu_ids=(1,)).config.instance_group
    assert (group.kind, group.gpus, group.profile) == (group.KIND_GPU, [1], ["0", "2"])


def test_an_ensemble_has_no_gpu_settings(tmp_path):
    files = {"config.pbtxt": ensemble(step("a", "X=X", "Y=Y")), "1": None, "trimaran.yaml": "gpu: {instances: 1}"}
    assert_says(refusal(write(tmp_path / "m", files)), "m/trimaran.yaml:1: gpu", "runs nothing itself")
