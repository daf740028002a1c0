"""Which instances a config asks for, and where they go. The GPUs here are only numbers."""

import pytest

from tests.control.made_up_cluster import node
from tests.repository.config.models import PLAIN, X, Y, assert_says, ensemble, load, python_model, refusal, step, write
from trimaran.control.placement.fleet import Fleet
from trimaran.control.placement.gpu_memory import GpuMemory
from trimaran.control.placement.needs import CONTEXT_BYTES, instance_bytes, read_needs
from trimaran.control.placement.plan import PlacementPlan
from trimaran.control.revision import Group, Needs, NodeDevice
from trimaran.model.errors import ServingError
from trimaran.repository.read import ReadOptions, read_model

MIB = 1 << 20
ENGINES_BY_GPU = """backend: "tensorrt"
cc_model_filenames [{ key: "7.5" value: "a.plan" }, { key: "8.0" value: "b.plan" }]"""


def memory(gpu_id, free_mib, promised_mib=0, load_limit=1):
    return GpuMemory(gpu_id, "T4", 1000 * MIB, free_mib * MIB, promised_mib * MIB, load_limit)


def fleet_of(*nodes):
    fleet = Fleet()
    fleet.update({each.id: each for each in nodes})
    return fleet


def wanted(folder, groups, settings="", nodes=None):
    fleet = fleet_of(*nodes or [node("a", gpus=(0, 2))])
    options = ReadOptions(gpu_ids=fleet.gpu_ids(None))
    source = read_model(python_model(folder / "m", PLAIN + groups, {"trimaran.yaml": settings}), options)
    plan = PlacementPlan(read_needs(source, 1, options, source.settings.pool), [], fleet)
    return sorted((spec.name, spec.kind, *spec.device) for spec in plan.added)


def chosen(memories, total=None, count=1, size_bytes=300 * MIB):
    needs = Needs((Group("m", "GPU", count),), total, gpu_bytes=size_bytes)
    fleet = fleet_of(node("a", gpus=[each.gpu_id for each in memories] or [3]))
    return [
        spec.device_id
        for spec in PlacementPlan(needs, [], fleet, {NodeDevice("a", each.gpu_id): each for each in memories}).added
    ]


def test_count_is_for_each_gpu(tmp_path):
    groups = "instance_group [{ count: 2 kind: KIND_GPU }, { kind: KIND_CPU }, { gpus: 2 }, { kind: KIND_MODEL }]"
    assert wanted(tmp_path, groups) == [
        *[(name, "GPU", "a", gpu) for name in ("m_0_0", "m_0_1") for gpu in (0, 2)],
        ("m_1_0", "CPU", "a", None),
        ("m_2_0", "GPU", "a", 2),
        ("m_3_0", "MODEL", "a", None),
    ]


def test_each_node_of_the_pool_gets_the_groups_that_it_has_devices_for(tmp_path):
    nodes = [node("a", "p", gpus=(0, 1)), node("b", "p", gpus=(0,)), node("c", "p"), node("d", gpus=(0, 1))]
    found = wanted(tmp_path, "instance_group [{}, { gpus: 1 }, { kind: KIND_CPU }]", "pool: p", nodes)
    assert [(name, *device) for name, _, *device in found] == [
        *[("m_0_0", "a", 0), ("m_0_0", "a", 1), ("m_0_0", "b", 0)],
        ("m_1_0", "a", 1),
        *[("m_2_0", each, None) for each in "abc"],
    ]


@pytest.mark.parametrize(("total", "on_gpus", "on_cpus"), [(1, 1, 0), (2, 1, 1), (4, 3, 1), (9, 7, 2)])
def test_groups_share_a_total_in_proportion_to_their_counts(tmp_path, total, on_gpus, on_cpus):
    found = wanted(tmp_path, "instance_group [{ count: 3 }, { kind: KIND_CPU }]", f"instances: {total}")
    assert [kind for _, kind, _, _ in found] == ["GPU"] * on_gpus + ["CPU"] * on_cpus


def test_a_total_reaches_every_node_before_it_takes_a_second_gpu_of_one(tmp_path):
    found = wanted(tmp_path, "", "instances: 3", [node(each, gpus=(0, 1, 2, 3)) for each in "abc"])
    assert sorted(name for _, _, name, _ in found) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("memories", "total", "expected"),
    [
        ([memory(0, 400), memory(1, 900)], 1, [1]),
        ([memory(0, 400), memory(1, 900)], 2, [1, 0]),
        ([memory(0, 400), memory(1, 900)], 4, [1, 0, 1, 1]),
        ([memory(0, 299), memory(1, 600)], 2, [1, 1]),
        ([memory(0, 400), memory(1, 900, promised_mib=501)], 1, [0]),
        ([memory(0, 400), memory(1, 900, load_limit=0.3)], 1, [0]),
    ],
)
def test_instances_spread_over_the_gpus_with_room(memories, total, expected):
    assert chosen(memories, total) == expected


def test_a_gpu_that_reports_no_memory_takes_anything():
    assert chosen([], size_bytes=1 << 50) == [3]


def test_a_refusal_has_the_numbers_of_the_gpu_that_is_short():
    with pytest.raises(ServingError) as caught:
        chosen([memory(0, 1000), memory(1, 950, promised_mib=100)], count=3)
    assert caught.value.message.startswith(
        "not enough GPU memory: its 3 new instances need at least 900 MiB, but GPU 1 (T4) has 950 MiB free of "
        "1,000 MiB, with 100 MiB promised to loads in progress; unload a model"
    )


def test_a_refusal_lists_only_the_roomiest_of_many_gpus():
    with pytest.raises(ServingError, match=r"but GPU 19 .*GPU 12 [^;]*; 12 other GPUs have no more; unload"):
        chosen([memory(gpu_id, gpu_id) for gpu_id in range(20)], total=1)


def test_the_load_limit_counts_all_that_is_used():
    memory(0, 200, load_limit=0.8).check_load_limit()
    with pytest.raises(ServingError, match=r"memory limit set for GPU 0 has exceeded.* lets loads fill 800 MiB"):
        memory(0, 199, load_limit=0.8).check_load_limit()
    with pytest.raises(ServingError, match="memory limit set for GPU 0 has exceeded"):
        chosen([memory(0, 199, load_limit=0.8)], size_bytes=0)


@pytest.mark.parametrize(
    ("settings", "key", "phrase"),
    [
        ("instances: 0", "instances", "a whole number, 1 or more"),
        ("instances: many", "instances", "a whole number, 1 or more"),
        ("pool: [a, b]", "pool", "the name of one pool"),
        ("pool: gpu large", "pool", "the name of one pool"),
    ],
)
def test_what_the_keys_cannot_be(tmp_path, settings, key, phrase):
    folder = python_model(tmp_path / "m", PLAIN, {"trimaran.yaml": settings})
    assert_says(refusal(folder), f"m/trimaran.yaml:1: {key}", phrase)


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


@pytest.mark.parametrize(("key", "value"), [("gpu", "{memory_bytes: 1}"), ("instances", "1"), ("pool", "p")])
def test_an_ensemble_is_not_placed(tmp_path, key, value):
    files = {"config.pbtxt": ensemble(step("a", "X=X", "Y=Y")), "1": None, "trimaran.yaml": f"{key}: {value}"}
    assert_says(refusal(write(tmp_path / "m", files)), f"m/trimaran.yaml:1: {key}", "runs nothing itself")
