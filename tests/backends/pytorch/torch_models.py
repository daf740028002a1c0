"""Saves small modules in each form, and loads them in this process."""

import warnings

import torch
from google.protobuf import text_format

from trimaran.backends import Instance, Model
from trimaran.backends.registry import create_backend
from trimaran.wire.config_json import config_to_dict
from trimaran.wire.proto.model_config_pb2 import ModelConfig


def file_in(folder, name):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    return folder / "1" / name


def save_script(folder, module):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.jit.save(torch.jit.script(module), file_in(folder, "model.pt"))


def save_export(folder, module, *args, **options):
    torch.export.save(torch.export.export(module, args, **options), file_in(folder, "model.pt2"))


def save_compiled(folder, module, *args, **options):
    """With the settings that compile soonest."""
    program = torch.export.export(module, args, **options)
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}), warnings.catch_warnings(action="ignore"):
        quickly = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
        path = str(file_in(folder, "model.pt2"))
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=quickly)


def tensors(role, names, dims="2", datatype="FP32"):
    return "".join(f'{role} {{ name: "{name}" data_type: TYPE_{datatype} dims: [{dims}] }}\n' for name in names.split())


def parameter(key, value):
    return f"parameters {{ key: '{key}' value {{ string_value: '{value}' }} }}\n"


def complete(folder, config_text=""):
    config = config_to_dict(text_format.Parse(config_text, ModelConfig()))
    config["default_model_filename"] = config["default_model_filename"] or min(folder.glob("1/model.p*")).name
    return create_backend("pytorch", Model("m", 1, folder), host=None).complete_config(config)


def load(folder, config_text="", kind="CPU", precision=None):
    backend = create_backend("pytorch", Model("m", 1, folder), host=None)
    backend.load(complete(folder, config_text), Instance("m_0_0", kind, 0, 1, precision))
    return backend
