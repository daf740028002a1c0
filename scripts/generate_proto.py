"""Compiles proto/*.proto into trimaran.wire.proto, or into the folder given as the only argument."""

import re
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
SCHEMAS = ROOT / "proto"
PACKAGE = "trimaran.wire.proto"


def adapt(code: str) -> str:
    """Makes protoc's output import its siblings from our package and register in our own descriptor pool."""
    code = re.sub(r"^import (\w+_pb2) as ", rf"from {PACKAGE} import \1 as ", code, flags=re.MULTILINE)
    code = re.sub(r"(BuildTopDescriptorsAndMessages\(DESCRIPTOR, ')", rf"\1{PACKAGE}.", code)
    code = code.replace(
        "from google.protobuf import descriptor_pool as _descriptor_pool", f"from {PACKAGE} import POOL as _POOL"
    )
    return "# mypy: ignore-errors\n" + code.replace("_descriptor_pool.Default()", "_POOL")


def generate(destination: Path) -> None:
    schemas = sorted(schema.name for schema in SCHEMAS.glob("*.proto"))
    with tempfile.TemporaryDirectory() as scratch:
        if protoc.main(["protoc", f"-I{SCHEMAS}", f"--python_out={scratch}", f"--pyi_out={scratch}", *schemas]):
            sys.exit("protoc failed")
        for stale in destination.glob("*_pb2.py*"):
            stale.unlink()
        for generated in Path(scratch).iterdir():
            (destination / generated.name).write_text(adapt(generated.read_text()))


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "services" / PACKAGE.replace(".", "/"))
