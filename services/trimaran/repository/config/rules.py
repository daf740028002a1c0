"""Runs every validation rule, and holds the small ones."""

import re
from collections.abc import Mapping
from itertools import pairwise

from google.protobuf.message import Message

from trimaran.model.errors import Code
from trimaran.repository.config.backends import is_ensemble
from trimaran.repository.config.batching import check_dynamic_batching, check_sequence_batching
from trimaran.repository.config.ensemble_graph import check_graph
from trimaran.repository.config.location import Location, unreadable
from trimaran.repository.config.samples import check_warmup
from trimaran.repository.config.tensors import check_tensors
from trimaran.repository.config.unsupported import check_unsupported
from trimaran.repository.config.validation import Validation


def check_config(validation: Validation) -> None:
    _check_enum_numbers(validation.config, validation.root)
    if validation.config.max_batch_size < 0:
        raise validation.root.at("max_batch_size").error(
            "'max_batch_size' must be non-negative value; 0 means that the model does not batch", Code.INTERNAL
        )
    check_unsupported(validation)
    check_tensors(validation)
    with unreadable():
        if is_ensemble(validation.config):
            check_graph(validation)
        check_dynamic_batching(validation)
        check_sequence_batching(validation)
        _check_response_cache(validation)
    check_warmup(validation)
    _check_resources(validation)
    _check_metrics(validation)


def _check_enum_numbers(message: Message, location: Location) -> None:
    """Protobuf takes any number for an enum."""
    for field, value in message.ListFields():
        if field.enum_type and value not in field.enum_type.values_by_number:
            raise location.at(field.name).error(f"{value} is none of {', '.join(field.enum_type.values_by_name)}")
        if not field.message_type:
            continue
        if not field.is_repeated:
            _check_enum_numbers(value, location.at(field.name))
            continue
        elements = [(str(key), value[key]) for key in value] if isinstance(value, Mapping) else enumerate(value)
        for step, element in elements:
            if isinstance(element, Message):
                _check_enum_numbers(element, location.at(field.name, step))


def _check_response_cache(validation: Validation) -> None:
    config = validation.config
    if not config.response_cache.enable:
        return
    if config.model_transaction_policy.decoupled:
        obstacle = "'decoupled' transaction policy"
    elif config.HasField("sequence_batching"):
        obstacle = "sequence batching scheduler"
    else:
        return
    raise validation.root.at("response_cache").error(
        f"Response Cache does not currently support model {config.name} with {obstacle}; remove this field"
    )


def _check_resources(validation: Validation) -> None:
    """These are warnings because the rate limiter is off unless the server is told otherwise."""
    is_global: dict[str, bool] = {}
    for index, group in enumerate(validation.config.instance_group):
        for position, resource in enumerate(group.rate_limiter.resources):
            location = validation.root.at("instance_group", index, "rate_limiter", "resources", position)
            if not (resource.name and resource.count):
                validation.warn(location, "a resource limits nothing without a 'name' and a 'count'")
            elif is_global.setdefault(resource.name, getattr(resource, "global")) != getattr(resource, "global"):
                validation.warn(location, f"resource '{resource.name}' is both global and per device; choose one")


def _check_metrics(validation: Validation) -> None:
    for tag in sorted(validation.config.metric_tags):
        if not re.fullmatch(r"[A-Za-z0-9_]+", tag):
            raise validation.root.at("metric_tags", tag).error(
                "a tag becomes a Prometheus label, so its key may hold only letters, digits and '_'"
            )
    for index, control in enumerate(validation.config.model_metrics.metric_control):
        location = validation.root.at("model_metrics", "metric_control", index)
        if not control.metric_identifier.family:
            raise location.at("metric_identifier").error("metric identifier must specify 'family', the metric's name")
        buckets = control.histogram_options.buckets
        if not buckets or not all(lower < upper for lower, upper in pairwise(buckets)):
            raise location.at("histogram_options", "buckets").error(
                "histogram options must specify non-empty 'buckets', in increasing order"
            )
