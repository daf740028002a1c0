"""Rules for `probe`, `traffic` and `canary` in trimaran.yaml."""

from collections.abc import Collection
from itertools import pairwise

from trimaran.model.errors import ServingError
from trimaran.model.request import Request
from trimaran.model.samples import sample_tensor
from trimaran.model.settings import ModelSettings, Probe, Sample
from trimaran.model.signature import Signature, TensorSpec
from trimaran.model.tensor import Tensor, format_shape
from trimaran.repository.config.backends import is_ensemble
from trimaran.repository.config.location import Location, suggest
from trimaran.wire.config_json import config_to_dict
from trimaran.wire.proto.model_config_pb2 import ModelConfig


def check_traffic(settings: ModelSettings, config: ModelConfig, root: Location) -> None:
    traffic, location = settings.traffic, root.at("traffic")
    if traffic.weights and not any(traffic.weights.values()):
        raise location.at("weights").error("every weight is 0; give one version more")
    header = traffic.sticky_header
    if header and not (header.isascii() and header.replace("-", "").replace("_", "").replace(".", "").isalnum()):
        raise location.at("sticky_header").error("this is not the name of a header; write one like x-user")
    if shadow := traffic.shadow:
        if is_ensemble(config) or config.HasField("sequence_batching"):
            raise location.at("shadow").error(
                "copies would compete with real requests for an ensemble's steps, or break off in the middle of a "
                "sequence; remove this key"
            )
        if traffic.weights.get(shadow.version):
            raise location.at("shadow", "version").error("this version takes real traffic; remove it from 'weights'")
    if canary := settings.canary:
        if traffic.weights:
            raise root.at("canary").error("a canary sets the weights itself; remove it or 'weights' under 'traffic'")
        if not canary.steps or any(later <= earlier for earlier, later in pairwise(canary.steps)):
            raise root.at("canary", "steps").error("give rising percentages, such as [5, 25, 50]")


def check_versions(settings: ModelSettings, versions: Collection[int], root: Location) -> None:
    """`versions` are those that the version policy serves."""
    traffic, location = settings.traffic, root.at("traffic")
    named = {version: location.at("weights", str(version)) for version in traffic.weights}
    if shadow := traffic.shadow:
        named[shadow.version] = location.at("shadow", "version")
    for version, here in named.items():
        if version not in versions:
            raise here.error(
                f"version {version} is not served, only {', '.join(map(str, versions))}; add its folder, "
                "and a version_policy such as { all {} } to config.pbtxt"
            )
    if shadow and len(versions) == 1:
        raise named[shadow.version].error("no other version is served to answer the real requests; add one")


def check_probe(probe: Probe, config: ModelConfig, root: Location) -> None:
    """`config` is complete."""
    signature, location = Signature(config_to_dict(config)), root.at("probe")
    request = Request(_tensors(probe.inputs, signature.inputs, location.at("inputs")), [], id="probe")
    try:
        signature.check(request)
    except ServingError as error:
        raise location.at("inputs").error(error.message.partition("] ")[2]) from None
    for tensor in _tensors(probe.expect, signature.outputs, location.at("expect")):
        shape = signature.outputs[tensor.name].shape
        if len(shape) != len(tensor.shape) or any(
            wanted not in (size, -1) for size, wanted in zip(tensor.shape, shape, strict=True)
        ):
            raise location.at("expect", tensor.name).error(
                f"the output's shape is {format_shape(shape)}, so it can never be {format_shape(tensor.shape)}"
            )


def _tensors(samples: dict[str, Sample], specs: dict[str, TensorSpec], location: Location) -> list[Tensor]:
    tensors = []
    for name, sample in samples.items():
        if name not in specs:
            raise location.at(name).error(f"the model has no such tensor; {suggest(name, specs)}")
        try:
            tensors.append(sample_tensor(name, sample, specs[name]))
        except ServingError as error:
            raise location.at(name).error(error.message) from None
    return tensors
