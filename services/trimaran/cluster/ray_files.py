"""What the embedded Ray node, its driver and its actors share: a private folder and Ray's environment variables."""

import os
from pathlib import Path


class RayFiles:
    def __init__(self, run_dir: Path) -> None:
        self.root = run_dir.absolute() / "ray"
        self.token = self.root / "token"
        self.address = self.root / "address"
        self.head_record = self.root / "head.pid"  # written last: the node is up
        self.output_fifo = self.root / "output"  # what actors write here reaches the head's standard error

    def configure_environment(self) -> None:
        """Call before importing Ray, which reads these once. Settings meant for another cluster are dropped."""
        for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_REDIS_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR"):
            os.environ.pop(name, None)
        os.environ.update(
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN_PATH=str(self.token),
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this is what keeps Ray on loopback
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",  # leave CUDA_VISIBLE_DEVICES alone
            RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1",  # it answers SIGTERM with a native stack trace
        )
