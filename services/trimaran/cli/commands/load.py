"""`trimaran load`: load a model, or reload it if it has changed."""

import argparse
import json
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from trimaran.cli import operator
from trimaran.host.terminal import print_line, printable
from trimaran.model.errors import invalid
from trimaran.model.text_files import decode, has_undecoded_bytes
from trimaran.repository.config.folder import CONFIG_FILE
from trimaran.repository.config.pbtxt import parse_config
from trimaran.repository.config.text import tidy
from trimaran.repository.snapshot import model_files
from trimaran.wire.proto.control_pb2 import LoadRequest

_MAX_UPLOAD_BYTES = 2**31 - 2**24  # a protobuf message holds 2 GiB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=operator.model_name, help="the model's name")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="use this config in place of the model's own; pbtxt or JSON"
    )
    parser.add_argument(
        "--upload", type=Path, metavar="DIR", help="send this model folder, in place of one in the repositories"
    )
    operator.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    request = LoadRequest(model=arguments.model)
    config_file = arguments.config
    try:
        if arguments.upload:
            request.files.update(_read_files(arguments.upload))
            request.config_json = "{}"  # for auto-complete to fill in
            if not config_file and CONFIG_FILE in request.files:
                config_file = arguments.upload / CONFIG_FILE
        if config_file:
            request.config_json = _read_config(config_file)
    except OSError as error:
        raise invalid(printable(f"cannot read '{error.filename}': {error.strerror}")) from None
    operator.call(arguments, "Load", request)
    print_line(printable(f"loaded '{arguments.model}'"))
    return 0


def _read_config(file: Path) -> str:
    text = tidy(decode(file.read_bytes(), file))
    if text.lstrip().startswith("{"):
        if has_undecoded_bytes(text):
            raise invalid(printable(f"{file}: JSON must be Unicode; save it as UTF-8"))
        return text
    warnings: list[str] = []
    config, _ = parse_config(text, str(file), warnings)
    for warning in warnings:
        print_line(f"warning: {warning}")
    return json.dumps(MessageToDict(config, preserving_proto_field_name=True))


def _read_files(folder: Path) -> dict[str, bytes]:
    files = {str(relative): folder / relative for relative in model_files(folder)}
    if not files:
        raise invalid(printable(f"there are no files in '{folder}'; name a model's folder, which holds 1/model.py"))
    if name := next(filter(has_undecoded_bytes, files), ""):
        raise invalid(printable(f"the name of '{folder / name}' is not UTF-8; rename it"))
    if sum(file.stat().st_size for file in files.values()) > _MAX_UPLOAD_BYTES:
        raise invalid(printable(f"'{folder}' holds 2 GiB or more, which is too much to send; put it in a repository"))
    return {name: file.read_bytes() for name, file in files.items()}
