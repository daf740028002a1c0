import pytest

from trimaran.cli.flags.values import SIZE
from trimaran.model.errors import ServingError
from trimaran.model.settings import ScalingSettings
from trimaran.repository.config.settings import parse_settings
from trimaran.repository.config.settings_rules import check_settings
from trimaran.wire.proto.model_config_pb2 import ModelConfig


def read(text, **config):
    settings, spec = parse_settings(text, "trimaran.yaml")
    check_settings(settings, ModelConfig(**config), spec)
    return settings


def test_only_the_maximum_is_required():
    settings = read("scaling:\r\n  max_instances: '8'\r\npinned: Yes\r\n")
    assert (settings.scaling, settings.pinned) == (ScalingSettings(8, 1, 20, 0.7, 60), True)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("scaling: {min_instances: 0}", "must specify 'max_instances'"),
        ("scaling: {min_instances: 3, max_instances: 2}", "more than max_instances, which is 2"),
        ("scaling: {min_instances: -1, max_instances: 2}", "0 or more"),
        ("scaling: {max_instances: 2, target_busy: 70}", "up to 1"),
        ("scaling: {max_instances: 2, target_busy: 0}", "above 0"),
        ("scaling: {max_instances: 2, scale_down_after_s: 5m}", "without a unit"),
        ("scaling: {max_instance: 2}", "max_instances"),
        ("pinned: always", "true or false"),
    ],
)
def test_a_mistake_is_named(text, complaint):
    with pytest.raises(ServingError, match=complaint):
        read(text)


@pytest.mark.parametrize("text", ["pinned: true", "scaling: {max_instances: 2}"])
def test_an_ensemble_has_nothing_to_scale(text):
    with pytest.raises(ServingError, match="set this for its steps"):
        read(text, platform="ensemble", ensemble_scheduling={"step": [{}]})


@pytest.mark.parametrize(
    ("text", "size_bytes"), [("123", 123), ("8GiB", 8 * 2**30), ("8Gi", 8 * 2**30), ("1.5 mb", 1_500_000)]
)
def test_a_budget_may_have_a_unit(text, size_bytes):
    assert SIZE.parse(text) == size_bytes


@pytest.mark.parametrize("text", ["", "-1", "8 gigs", "50%", "9999999999999TiB"])
def test_a_budget_that_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match="such as 500MB"):
        SIZE.parse(text)
