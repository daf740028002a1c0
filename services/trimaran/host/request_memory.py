"""How much memory a gateway or a scheduler may spend on open requests."""

from trimaran.host.cpus import usable_memory_bytes
from trimaran.model.options import ServerOptions
from trimaran.wire.request_memory import RequestMemory

_DEFAULT_SHARE = 0.25


def create_request_memory(options: ServerOptions, replicas: int | None) -> RequestMemory:
    """By default, the replicas on this machine divide a share of its memory, or of its container's."""
    return RequestMemory(options.request_memory_bytes or int(usable_memory_bytes() * _DEFAULT_SHARE / (replicas or 1)))
