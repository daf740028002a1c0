"""Our schemas against the descriptors that tritonclient ships."""

import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, text_format
from tritonclient.grpc import model_config_pb2 as their_config
from tritonclient.grpc import service_pb2 as their_inference

from trimaran.wire.proto import inference_pb2, model_config_pb2

ROOT = Path(__file__).parents[2]
GENERATED = ROOT / "services/trimaran/wire/proto"


def file_of(module):
    return descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)


def facts(file):
    """All that a peer can observe of a schema, by full name. Only the order of declaration is left out."""
    found = {"syntax": file.syntax}

    def add_enums(scope, enums):
        for enum in enums:
            found[f"{scope}.{enum.name}"] = {value.name: value.number for value in enum.value}

    def add_messages(scope, messages):
        for message in messages:
            name = f"{scope}.{message.name}"
            found[name] = "map entry" if message.options.map_entry else "message"
            for field in message.field:
                oneof = message.oneof_decl[field.oneof_index].name if field.HasField("oneof_index") else None
                found[f"{name}.{field.name}"] = (
                    (field.number, field.label, field.type, field.type_name),
                    (oneof, field.proto3_optional, field.json_name, str(field.options)),
                )
            add_enums(name, message.enum_type)
            add_messages(name, message.nested_type)

    add_enums(file.package, file.enum_type)
    add_messages(file.package, file.message_type)
    for service in file.service:
        for method in service.method:
            found[f"/{file.package}.{service.name}/{method.name}"] = (
                (method.input_type, method.client_streaming),
                (method.output_type, method.server_streaming),
            )
    return found


@pytest.mark.parametrize(
    ("ours", "theirs", "landmarks"),
    [
        (
            inference_pb2,
            their_inference,
            {
                "/inference.GRPCInferenceService/ModelStreamInfer",
                "inference.ModelInferRequest.InferInputTensor.ParametersEntry.value",
            },
        ),
        (
            model_config_pb2,
            their_config,
            {"inference.DataType", "inference.ModelSequenceBatching.Control.Kind", "inference.ModelInput.dims"},
        ),
    ],
    ids=["inference", "model_config"],
)
def test_every_message_field_enum_and_rpc_is_tritons(ours, theirs, landmarks):
    expected = facts(file_of(theirs))
    assert landmarks <= set(expected)
    assert facts(file_of(ours)) == expected


def test_messages_cross_the_wire_in_both_directions():
    text = """
        config {
          name: "m" max_batch_size: 8 input { name: "X" data_type: TYPE_BF16 dims: [-1, 3] }
          dynamic_batching { priority_queue_policy { key: 2 value { timeout_action: DELAY } } }
        }
    """
    ours = text_format.Parse(text, inference_pb2.ModelConfigResponse())
    theirs = text_format.Parse(text, their_inference.ModelConfigResponse())
    assert their_inference.ModelConfigResponse.FromString(ours.SerializeToString()) == theirs
    assert inference_pb2.ModelConfigResponse.FromString(theirs.SerializeToString()) == ours


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1], ids=["ours first", "tritonclient first"])
def test_both_import_in_one_process(order):
    imports = [
        "from trimaran.wire.proto import control_pb2, inference_pb2 as ours",
        "from tritonclient.grpc import service_pb2 as theirs",
    ]
    proof = "assert ours.DESCRIPTOR.pool is not theirs.DESCRIPTOR.pool"
    subprocess.run([sys.executable, "-W", "error", "-c", "\n".join([*imports[::order], proof])], check=True)


@pytest.mark.slow
def test_the_generated_code_is_current(tmp_path):
    def contents(folder):
        return {file.name: file.read_text() for file in folder.glob("*_pb2.py*")}

    subprocess.run([sys.executable, ROOT / "scripts/generate_proto.py", tmp_path], check=True)
    assert {"inference_pb2.py", "model_config_pb2.pyi"} <= set(contents(tmp_path))
    assert contents(GENERATED) == contents(tmp_path), "run `make proto`"
