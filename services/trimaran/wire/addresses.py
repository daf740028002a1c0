"""Where a service listens: "unix:PATH", or "HOST:PORT" with an IPv6 host in brackets."""

import socket
from ipaddress import ip_address

from trimaran.model.errors import invalid
from trimaran.model.options import ServerOptions

UNIX = "unix:"


def is_unix(address: str) -> bool:
    return address.startswith(UNIX)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(address: str) -> tuple[str, int]:
    """Raises ServingError unless it is HOST:PORT."""
    host, _, port = address.rpartition(":")
    is_bracketed = host.startswith("[") and host.endswith("]")
    has_port = port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 2**16
    if not (host and has_port) or (":" in host and not is_bracketed) or "/" in host:
        raise invalid(f"{address!r} is not an address; write HOST:PORT, as in control:8004 or [::1]:8004")
    return host[1:-1] if is_bracketed else host, int(port)


def of_scheduler(options: ServerOptions) -> str:
    """Where the scheduler with these options is reached. It is also that scheduler's id."""
    if options.mesh.control_address:
        host = options.mesh.advertise_address
        return join(host, options.mesh.link_port or _free_port(host))
    return scheduler_socket(options, options.replica)


def scheduler_socket(options: ServerOptions, replica: int) -> str:
    return f"{UNIX}{options.run_dir}/scheduler-{replica}.sock"


def _free_port(host: str) -> int:
    with socket.create_server(("", 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return int(probe.getsockname()[1])


def to_bind(address: str, own_host: str = "") -> str:
    """Every interface, since a Service or NAT may lead here too, unless the address is loopback."""
    if is_unix(address):
        return address
    host, port = split(address)
    try:
        is_loopback = ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    return address if is_loopback else join("::" if ":" in host + own_host else "0.0.0.0", port)
