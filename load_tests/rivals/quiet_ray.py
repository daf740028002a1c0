"""A Ray cluster that can run Serve, on loopback. A stock `ray.init()` would query cloud metadata addresses."""

import logging
import os
import secrets
from pathlib import Path
from typing import Any

from trimaran.cluster.ray_files import RayFiles
from trimaran.cluster.ray_role import RayRole

_CPUS = 16  # only a count for Serve to place replicas by


def start_ray(folder: Path) -> None:
    """Makes this process the cluster's driver. Call it before importing Ray; the cluster ends with the calling thread.

    The folder's path must be short, since Unix sockets go in it.
    """
    files = RayFiles(folder)
    files.root.mkdir(mode=0o700)
    files.token.write_text(secrets.token_hex(32))
    files.configure_environment()
    # On a busy machine, Serve would kill its proxy for being slow to start.
    os.environ.update(RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S="120", RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S="120")

    import ray  # noqa: PLC0415 (after the environment is set)

    from trimaran.cluster.trimmed_ray import TrimmedNode  # noqa: PLC0415

    class ServeNode(TrimmedNode):
        def get_resource_and_label_spec(self) -> Any:
            spec = super().get_resource_and_label_spec()
            spec.num_cpus = _CPUS
            spec.resources = {"node:__internal_head__": 1}  # where Serve puts its controller
            return spec

    node = ServeNode(files.root, RayRole())
    ray._private.services.find_node_ids = lambda: {node.node_id}  # of the Ray nodes on this host
    ray.init(node.gcs_address, log_to_driver=False, logging_level=logging.ERROR)
