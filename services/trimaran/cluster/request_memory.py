"""How much memory a gateway or a scheduler may spend on open requests."""

import os

from trimaran.cluster.cpus import memory_limit_bytes
from trimaran.model.options import ServerOptions
from trimaran.wire.room import Room

_DEFAULT_SHARE = 0.25


def room_for_requests(options: ServerOptions, replicas: int) -> Room:
    """By default, the replicas on this machine divide a share of its memory, or of its container's."""
    memory_bytes = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), memory_limit_bytes())
    return Room(options.request_memory_bytes or int(memory_bytes * _DEFAULT_SHARE / replicas))
