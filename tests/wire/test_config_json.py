import json

import pytest
from google.protobuf import text_format

from trimaran.model.errors import Code, ServingError
from trimaran.wire.config_json import config_from_dict, config_to_dict
from trimaran.wire.proto.model_config_pb2 import ModelConfig


def parse(text):
    return text_format.Parse(text, ModelConfig())


def fill(message):
    """Sets every field that can be set together."""
    for field in message.DESCRIPTOR.fields:
        if field.containing_oneof and message.WhichOneof(field.containing_oneof.name):
            continue
        value = getattr(message, field.name)
        scalar = {field.TYPE_STRING: "é", field.TYPE_BOOL: True, field.TYPE_FLOAT: 0.1}.get(field.type, 7)
        if field.enum_type:
            scalar = field.enum_type.values[-1].number
        if field.message_type and field.message_type.GetOptions().map_entry:
            key, element = field.message_type.fields
            key = "key" if key.type == key.TYPE_STRING else 3
            if element.message_type:
                fill(value[key])
            else:
                value[key] = "value"
        elif field.message_type:
            fill(value.add() if field.is_repeated else value)
        elif field.is_repeated:
            value.append(scalar)
        else:
            setattr(message, field.name, scalar)
    return message


def test_an_empty_config_shows_its_scalars_and_collections_but_no_messages():
    assert config_to_dict(ModelConfig()) == {
        "name": "",
        "platform": "",
        "backend": "",
        "runtime": "",
        "max_batch_size": 0,
        "input": [],
        "output": [],
        "batch_input": [],
        "batch_output": [],
        "instance_group": [],
        "default_model_filename": "",
        "cc_model_filenames": {},
        "metric_tags": {},
        "parameters": {},
        "model_warmup": [],
    }


def test_dims_are_numbers_and_enums_are_names():
    shown = config_to_dict(parse('output { name: "Y" data_type: TYPE_FP32 dims: [-1, 5000000000] reshape {} }'))
    assert shown["output"] == [
        {
            "name": "Y",
            "data_type": "TYPE_FP32",
            "dims": [-1, 5_000_000_000],
            "reshape": {"shape": []},
            "label_filename": "",
            "is_shape_tensor": False,
            "is_non_linear_format_io": False,
        }
    ]


def test_only_the_chosen_member_of_a_oneof_shows_even_if_it_is_empty():
    shown = config_to_dict(parse("version_policy { all {} } dynamic_batching {}"))
    assert shown["version_policy"] == {"all": {}}
    assert shown["dynamic_batching"]["max_queue_delay_microseconds"] == 0
    assert "sequence_batching" not in shown


def test_map_keys_are_text_and_in_order():
    policies = "priority_queue_policy [{ key: 10 value {} }, { key: 2 value {} }]"
    shown = config_to_dict(parse(f"dynamic_batching {{ {policies} }}"))
    assert list(shown["dynamic_batching"]["priority_queue_policy"]) == ["2", "10"]


def test_a_float_shows_as_it_was_written():
    shown = config_to_dict(parse("sequence_batching { direct { minimum_slot_utilization: 0.1 } }"))
    assert shown["sequence_batching"]["direct"]["minimum_slot_utilization"] == 0.1


def test_the_dims_of_an_initial_state_are_text_as_in_triton():
    shown = config_to_dict(parse("sequence_batching { state { dims: [2] initial_state { dims: [2] } } }"))
    [state] = shown["sequence_batching"]["state"]
    assert (state["dims"], state["initial_state"][0]["dims"]) == ([2], ["2"])


@pytest.mark.parametrize("scheduler", ["dynamic_batching", "sequence_batching", "ensemble_scheduling"])
def test_every_field_survives_a_round_trip(scheduler):
    config = fill(ModelConfig())
    fill(getattr(config, scheduler))
    assert config_from_dict(json.loads(json.dumps(config_to_dict(config)))) == config


def test_other_json_spellings_are_read():
    data = {"maxBatchSize": "8", "input": [{"dataType": 11, "dims": ["-1", 3.0]}], "dynamic_batching": None}
    assert config_from_dict(data) == parse("max_batch_size: 8 input { data_type: TYPE_FP32 dims: [-1, 3] }")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([], "must be a JSON object, not list"),
        ({"max_batch": 8}, 'no field named "max_batch"'),
        ({"max_batch_size": "many"}, "max_batch_size"),
        ({"max_batch_size": 2**40}, "max_batch_size"),
        ({"max_batch_size": float("inf")}, "max_batch_size"),
        ({"input": {"name": "X"}}, "input"),
        ({"input": [7]}, "input"),
        ({"input": [{"data_type": "FP32"}]}, "FP32"),
        ({"name": "\ud800"}, "name"),
        ({"parameters": {"key": "bare"}}, "parameters"),
        ({"dynamic_batching": True}, "dynamic_batching"),
        ({"dynamic_batching": {}, "sequence_batching": {}}, "scheduling_choice"),
    ],
)
def test_a_bad_config_is_refused_in_one_line_that_names_the_field(data, words):
    with pytest.raises(ServingError) as caught:
        config_from_dict(data)
    assert caught.value.code == Code.INVALID_ARGUMENT
    assert words in caught.value.message
    assert "\n" not in caught.value.message
