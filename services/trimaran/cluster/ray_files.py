"""What this host's Ray node, its driver and its actors share: a private folder and Ray's environment variables."""

import asyncio
import os
from pathlib import Path

from trimaran.host.processes import ProcessHandle
from trimaran.model.options import ServerOptions

POOL_LABEL = "trimaran/pool"  # only the Ray nodes that have it run instances
AGENT_LABEL = "trimaran/agent"  # the node runs an agent of its own, so control starts none
AGENT_SOCKET = "agent.sock"  # in the run folder
# How long a node and its workers carry on without the head. A new head ends the wait at once.
HEAD_TIMEOUT_S = 3600

_NODE_POLL_S = 0.02


def keeps_ray_credentials(options: ServerOptions) -> bool:
    """Whether Ray's own settings name the token, as for somebody else's cluster, and not the cluster's secret."""
    is_secret_made_up = Path(options.mesh.secret_file).parent == Path(options.run_dir)
    return not options.part and (is_secret_made_up or "RAY_AUTH_MODE" in os.environ)


class RayFiles:
    def __init__(self, run_dir: Path) -> None:
        self.root = run_dir.absolute() / "ray"
        self.token = self.root / "token"
        self.address = self.root / "address"
        self.node_id = self.root / "node-id"
        self.node_record = self.root / "node.pid"  # written last: the node is up
        self.output_fifo = self.root / "output"  # what actors write here reaches the node's standard error

    def open_output(self) -> int:
        os.mkfifo(self.output_fifo, 0o600)
        return os.open(self.output_fifo, os.O_RDWR | os.O_NONBLOCK)  # as a writer too, or it ends with the last actor

    async def wait_for_node(self) -> ProcessHandle:
        """The process that owns this host's Ray node, once that is up."""
        while not (owner := ProcessHandle.from_record(self.node_record)):
            await asyncio.sleep(_NODE_POLL_S)
        return owner

    def configure_environment(self, *, keep_credentials: bool = False) -> None:
        """Call before importing Ray, which reads these once. Settings meant for another cluster are dropped."""
        for name in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR"):
            os.environ.pop(name, None)
        if not keep_credentials:
            os.environ.pop("RAY_AUTH_TOKEN", None)
            os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(self.token))
        os.environ.update(
            # On Linux too, this keeps Ray on loopback unless it is given an address, and from looking for one outside.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL="minor",  # a rebuilt image must not need a new head
            RAY_gcs_rpc_server_reconnect_timeout_s=str(HEAD_TIMEOUT_S),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",  # leave CUDA_VISIBLE_DEVICES alone
            RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1",  # it answers SIGTERM with a native stack trace
        )
