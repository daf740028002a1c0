"""A Ray node cut down to what placing actors needs: the raylet, and on the head the GCS.

No supported switch does this, so it leans on Ray's private classes, and Ray is pinned exactly.
"""

import logging
import os
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

from ray import _raylet
from ray._private import ray_constants, services, utils
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_and_label_spec import ResourceAndLabelSpec

from trimaran.cluster.ray_files import HEAD_TIMEOUT_S
from trimaran.cluster.ray_role import LOOPBACK, RayRole
from trimaran.host.cpus import usable_cpus

_NO_PORT = -1
_RARELY_MS = 60_000
_NEVER_S = 10**9

_SYSTEM_CONFIG = {
    # Workers: started on demand, at normal priority, and never killed or interrupted by Ray.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "worker_niceness": 0,
    "memory_monitor_refresh_ms": 0,
    "start_python_gc_manager_thread": False,
    "local_gc_interval_s": _NEVER_S,
    # Nothing reads Ray's metrics and events, and no objects are stored.
    "enable_metrics_collection": False,
    "enable_open_telemetry": False,
    "enable_ray_event": False,
    "enable_timeline": False,
    "event_stats": False,
    "event_log_reporter_enabled": False,
    "task_events_report_interval_ms": 0,
    "debug_dump_period_milliseconds": 0,
    "automatic_object_spilling_enabled": False,
    # Timers that wake an idle machine up to ten times a second, for features that are not in use.
    "free_objects_period_milliseconds": _RARELY_MS,
    "gcs_pull_resource_loads_period_milliseconds": _RARELY_MS,
    "kill_idle_workers_interval_ms": _RARELY_MS,
    "local_fs_monitor_interval_ms": _RARELY_MS,
    "metrics_report_interval_ms": _RARELY_MS,
    "object_manager_timer_freq_ms": _RARELY_MS,
    "raylet_check_gc_period_milliseconds": _RARELY_MS,
    "raylet_report_resources_period_milliseconds": 1000,
    "report_worker_backlog_interval_ms": _RARELY_MS,
    # Ray sizes its thread pools by the host's cores.
    "gcs_server_rpc_client_thread_num": 1,
    "gcs_server_rpc_server_thread_num": 1,
    "num_server_call_thread": 1,
    "core_worker_num_server_call_thread": 1,
    "object_manager_rpc_threads_num": 1,
}

# Our process watches the one raylet itself, so a machine that stalls must not be taken for dead.
_EMBEDDED_CONFIG = {
    "health_check_period_ms": _RARELY_MS,
    "health_check_timeout_ms": _RARELY_MS,
    "raylet_liveness_self_check_interval_ms": _RARELY_MS,
}
_CLUSTER_CONFIG = {
    # A node is dead after 4 s of refusals, or about 25 s of silence.
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 5000,
    "health_check_failure_threshold": 4,
    # A raylet waits for a head that is away, and ends as soon as one answers that does not know it.
    "gcs_rpc_server_reconnect_timeout_s": HEAD_TIMEOUT_S,
    "raylet_liveness_self_check_interval_ms": 1000,
    "maximum_gcs_dead_node_cached_count": 20,
    "maximum_gcs_destroyed_actor_cached_count": 1000,
}

# The raylet insists on starting two agents, and dies with them. This stand-in waits for the raylet to close its input.
_IDLE_AGENT_COMMAND = ["/bin/sh", "-c", "read _"]


class TrimmedNode(Node):  # type: ignore[misc]
    """Started by the constructor. The kernel kills its processes when the thread that made it ends."""

    def __init__(self, temp_dir: Path, role: RayRole) -> None:
        self._role = role
        logging.getLogger("ray").setLevel(logging.WARNING)
        services._build_python_executable_command_memory_profileable = lambda *_, **__: _IDLE_AGENT_COMMAND
        utils.get_dashboard_dependency_error = ImportError  # the real check imports the dashboard, which is slow
        # The absent runtime-environment agent must have a real port. Holding it keeps other programs off it.
        self._unserved = socket.socket()
        self._unserved.bind((LOOPBACK, 0))
        parameters = RayParams(
            node_ip_address=role.ip_address,
            temp_dir=str(temp_dir),
            plasma_directory=str(temp_dir),  # /dev/shm is too small in a container
            no_monitor=True,
            include_log_monitor=False,
            runtime_env_agent_port=self._unserved.getsockname()[1],
            **_role_parameters(role),
            **_port_parameters(role.first_port),
        )
        super().__init__(parameters, head=not role.head_address, shutdown_at_exit=False)

    @property
    def processes(self) -> dict[str, subprocess.Popen[bytes]]:
        return {name: started[0].process for name, started in self.all_processes.items()}

    def logged_errors(self, process_name: str) -> list[str]:
        log = Path(self._logs_dir, f"{process_name}.err")
        return log.read_text(errors="replace").splitlines() if log.exists() else []

    def start_api_server(self, **_: Any) -> None:
        """The dashboard queries cloud metadata addresses, even when it is turned off."""

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        # The raylet waits to hear which ports the dashboard agent opened.
        for name in (
            _raylet.METRICS_AGENT_PORT_NAME,
            _raylet.METRICS_EXPORT_PORT_NAME,
            _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
        ):
            _raylet.persist_port(self._session_dir, self._node_id, name, _NO_PORT)
        super().start_raylet(*arguments, **options)
        # Ray's own wait, which follows, looks only once a second.
        while _raylet.NodeID.from_hex(self._node_id) not in self.get_gcs_client().get_all_node_info():
            if self.dead_processes():
                raise RuntimeError("\n".join(["Ray's raylet did not start", *self.logged_errors("raylet")]))
            time.sleep(0.01)

    def get_resource_and_label_spec(self) -> ResourceAndLabelSpec:
        """Actors claim no resources, so skip Ray's search for accelerators, which may query a metadata address too."""
        spec = ResourceAndLabelSpec(
            num_cpus=usable_cpus() if self._role.runs_workers else 0,  # as many actors may start at once
            num_gpus=0,
            memory=0,
            object_store_memory=ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES,
            resources={},
            labels=dict(self._role.labels),
        )
        spec._is_resolved = True
        return spec


def _role_parameters(role: RayRole) -> dict[str, Any]:
    if role.head_address:
        return {"gcs_address": role.head_address}
    parameters: dict[str, Any] = {
        "session_name": "s",  # short, as it is in Unix socket paths, and the same for a head that Redis restores
        "gcs_server_port": role.gcs_port,
        "_system_config": _SYSTEM_CONFIG | (_CLUSTER_CONFIG if role.gcs_port else _EMBEDDED_CONFIG),
    }
    if role.redis_address:
        parameters |= {
            "external_addresses": [role.redis_address] * 2,  # the primary, and its one shard
            "redis_address": role.redis_address,
            "redis_username": os.environ.get("REDIS_USERNAME", ""),
            "redis_password": os.environ.get("REDIS_PASSWORD", ""),
        }
    return parameters


def _port_parameters(first_port: int) -> dict[str, int]:
    offsets = {"node_manager_port": 0, "object_manager_port": 1, "min_worker_port": 20, "max_worker_port": 1019}
    return {name: first_port + offset for name, offset in offsets.items()} if first_port else {}
