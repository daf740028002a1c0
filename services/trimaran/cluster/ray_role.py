"""The role of this host's Ray node in its cluster."""

from dataclasses import dataclass, field

from trimaran.cluster.ray_files import AGENT_LABEL, POOL_LABEL
from trimaran.model.options import ServerOptions
from trimaran.wire import addresses

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class RayRole:
    """The defaults describe the embedded node: a cluster of one, on any free ports of loopback."""

    ip_address: str = LOOPBACK
    head_address: str = ""  # empty if it is the head
    gcs_port: int = 0
    redis_address: str = ""
    first_port: int = 0
    runs_workers: bool = True
    labels: dict[str, str] = field(default_factory=dict)


def role_of(options: ServerOptions) -> RayRole:
    ip_address, first_port = options.mesh.advertise_address, options.ray_node_port
    if options.node.is_head:
        return RayRole(
            ip_address=ip_address,
            gcs_port=addresses.split(options.ray_address)[1],
            redis_address=options.node.redis_address,
            first_port=first_port,
            runs_workers=False,
        )
    if not options.ray_address:
        return RayRole()
    # Control runs a node too, though only because a Ray driver needs one beside it.
    runs_workers = options.part == "node"
    return RayRole(
        ip_address=ip_address,
        head_address=options.ray_address,
        first_port=first_port,
        runs_workers=runs_workers,
        labels={POOL_LABEL: options.node.pool, AGENT_LABEL: "own"} if runs_workers else {},
    )
