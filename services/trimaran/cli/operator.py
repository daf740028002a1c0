"""What the operator's commands share: how they find control, and how they call it."""

import argparse
import asyncio
import os
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from trimaran.model.errors import invalid, unavailable
from trimaran.model.options import MeshOptions
from trimaran.model.text_files import has_undecoded_bytes
from trimaran.wire.control.client import ControlClient
from trimaran.wire.security.credentials import Credentials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--control-address",
        default=os.environ.get("TRIMARAN_CONTROL_ADDRESS", ""),
        metavar="HOST:PORT",
        help="where control listens, or unix:PATH (default: $TRIMARAN_CONTROL_ADDRESS, "
        "or else the one `trimaran serve` that you run on this machine)",
    )
    parser.add_argument(
        "--cluster-secret-file",
        default=os.environ.get("TRIMARAN_CLUSTER_SECRET_FILE", ""),
        metavar="FILE",
        help="the cluster's secret, which HOST:PORT asks for (default: $TRIMARAN_CLUSTER_SECRET_FILE)",
    )
    parser.add_argument(
        "--cluster-tls-ca",
        default=os.environ.get("TRIMARAN_CLUSTER_TLS_CA", ""),
        metavar="FILE",
        help="speak TLS to control, and trust this authority (default: $TRIMARAN_CLUSTER_TLS_CA)",
    )


def model_name(text: str) -> str:
    """The `type` of an argument."""
    if has_undecoded_bytes(text):
        raise argparse.ArgumentTypeError("a model's name must be UTF-8")
    return text


def call(arguments: argparse.Namespace, method: str, request: Message) -> Any:
    """One call of the control API. Raises ServingError."""

    async def call_once() -> Any:
        client = connect(arguments)
        try:
            return await client.call(method, request)
        finally:
            await client.close()

    return asyncio.run(call_once())


def connect(arguments: argparse.Namespace) -> ControlClient:
    """For several calls on one event loop. The caller closes it."""
    address = arguments.control_address or local_address([os.environ.get("TMPDIR") or "/tmp", "/tmp", "/var/tmp"])
    mesh = MeshOptions(secret_file=arguments.cluster_secret_file, tls_ca_file=arguments.cluster_tls_ca)
    return ControlClient(address, Credentials.read(mesh))


def local_address(temp_dirs: Iterable[str]) -> str:
    """That of the one server which this user runs, among those whose private folders are in `temp_dirs`."""
    folders = {folder for each in temp_dirs for folder in Path(each).resolve().glob("trimaran-*")}
    addresses = [f"unix:{folder}/control.sock" for folder in sorted(folders) if _is_own_server(folder)]
    if not addresses:
        raise unavailable(
            "you run no `trimaran serve` on this machine; start one, or name a server with --control-address"
        )
    if len(addresses) > 1:
        choices = "".join(f"\n  --control-address={address}" for address in addresses)
        raise invalid(f"you run {len(addresses)} servers on this machine; choose one (each logs its own):{choices}")
    return addresses[0]


def _is_own_server(folder: Path) -> bool:
    """Anyone may make a folder in /tmp, and a server that was killed leaves its socket behind."""
    try:
        if folder.lstat().st_uid != os.geteuid():
            return False
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            probe.connect(str(folder / "control.sock"))
    except OSError:
        return False
    return True
