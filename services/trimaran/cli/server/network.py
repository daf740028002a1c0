"""Checks, before anything starts, what a part needs in order to reach other hosts, and fills in the rest."""

import logging
import secrets
import signal
import socket
import sys
import time
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from trimaran.model.errors import invalid
from trimaran.model.options import ServerOptions
from trimaran.wire import addresses
from trimaran.wire.security.credentials import Credentials

logger = logging.getLogger(__name__)

CONTROL_PORT = 8004
HEAD_PORT = 6379

_LOOKUP_RETRY_S = 0.5
_LOOKUPS_PER_LOG_LINE = 60


def resolve_addresses(options: ServerOptions) -> ServerOptions:
    """Raises ServingError. It may wait for a name to appear in DNS, since parts start in any order."""
    mesh = options.mesh
    if not (options.part or options.ray_address or mesh.control_address):
        return options
    _require_flags(options)
    credentials = Credentials.read(mesh)
    if options.part:
        credentials.require_secret()
    if options.part == "gateway":  # which nobody in the cluster dials
        return options

    own_address = _own_address(options)
    control_address = mesh.control_address or addresses.join(own_address, CONTROL_PORT)
    if options.node.is_head:
        head_port = addresses.split(options.ray_address)[1] if options.ray_address else HEAD_PORT
        options = replace(options, ray_address=addresses.join(own_address, head_port))
        _require_free(own_address, head_port, "--ray-address")
    if options.ray_address and options.ray_node_port and options.part != "scheduler":
        _require_free(own_address, options.ray_node_port, "--ray-node-port, or 0 for any")
    return replace(options, mesh=replace(mesh, advertise_address=own_address, control_address=control_address))


def with_secret(options: ServerOptions) -> ServerOptions:
    """`trimaran serve` makes up a secret if it needs one, and hands it to the nodes itself."""
    if options.mesh.secret_file or not options.mesh.control_address:
        return options
    file = Path(options.run_dir, "secret")
    file.write_text(secrets.token_hex(32))
    return replace(options, mesh=replace(options.mesh, secret_file=str(file)))


def _require_flags(options: ServerOptions) -> None:
    if options.part and not options.node.is_head and not options.mesh.control_address:
        raise invalid(f"--control-address is required: where control answers, such as control:{CONTROL_PORT}")
    if options.part == "node" and not (options.node.is_head or options.ray_address):
        raise invalid(f"--ray-address is required: where Ray's head answers, such as head:{HEAD_PORT}; or give --head")
    if options.part in ("", "control") and options.ray_address and options.launcher != "ray":
        raise invalid("--launcher=process runs instances on this host, and --ray-address on others; keep one")


def _own_address(options: ServerOptions) -> str:
    """An IP address: the one given, or else the one that this host's traffic to the cluster comes from."""
    if given := options.mesh.advertise_address:
        found = _look_up(given)[1]
        if found in ("0.0.0.0", "::"):
            raise invalid(f"--advertise-address: the others cannot dial {found}; give one of this host's addresses")
        return found
    uses_ray = options.ray_address and options.part != "scheduler"
    peer = options.ray_address if uses_ray else options.mesh.control_address
    family, peer_address = _look_up(addresses.split(peer)[0] if peer else socket.gethostname())
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((peer_address, 1))  # sends nothing
            return str(route.getsockname()[0])
    except OSError as error:
        raise invalid(f"cannot find a route to {peer_address}: {error.strerror}; check the address") from None


def _look_up(host: str) -> tuple[socket.AddressFamily, str]:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # PID 1 would ignore it
    lookups = count()
    while True:
        try:
            family, *_, address = min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))  # IPv4 first
            return family, str(address[0])
        except UnicodeError:
            raise invalid(f"{host!r} is not a host's name") from None
        except socket.gaierror as error:
            if next(lookups) % _LOOKUPS_PER_LOG_LINE == 0:
                logger.info("waiting for the name '%s' to resolve (%s)", host, error.strerror)
            time.sleep(_LOOKUP_RETRY_S)


def _require_free(host: str, port: int, flag: str) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        fix = f"choose another with {flag}" if "in use" in cause else "check --advertise-address"
        raise invalid(f"Ray cannot listen on {addresses.join(host, port)}: {cause}; {fix}") from None
