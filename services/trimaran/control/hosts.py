"""Where control's workers run: on this machine, or on the nodes of a cluster."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from trimaran.cluster.cluster_launcher import ClusterLauncher
from trimaran.cluster.launcher import Launcher
from trimaran.cluster.process_launcher import ProcessLauncher
from trimaran.cluster.ray_launcher import RayLauncher
from trimaran.control.controller import Controller
from trimaran.control.node_files import NodeFiles
from trimaran.control.revision import SERVING
from trimaran.host.metrics_port import serve_metrics_port
from trimaran.model.options import ServerOptions
from trimaran.telemetry.siblings import offer_page
from trimaran.wire.proto.control_pb2 import NodeOrder, NodeReport


class Hosts:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._cluster = ClusterLauncher(options) if options.ray_address else None
        local = RayLauncher if options.launcher == "ray" else ProcessLauncher
        self.launcher: Launcher = self._cluster or local(Path(options.run_dir), options.gpu)
        self._unready_reason = ""

    def calls(self, controller: Controller) -> dict[str, Callable[[Any], Awaitable[Any]]]:
        if (cluster := self._cluster) is None:
            return {}
        files = NodeFiles(lambda: {revision.folder for revision in controller.state.revisions.values()})

        async def report_node(report: NodeReport) -> NodeOrder:
            order = await cluster.answer_report(report)
            if not report.is_ready:
                order.unready_reason = _why_node_is_unready(controller, report.id)
            return order

        return files.calls | {"ReportNode": report_node}

    async def open_probes(self, own_metrics: Callable[[], str]) -> None:
        """Call it once the control API is open."""
        cluster = self._cluster

        async def why_unready() -> str:
            return self._unready_reason

        def render() -> str:
            return own_metrics() + (cluster.metrics() if cluster else "")

        async def metrics() -> str:
            return render()

        await offer_page(self._options, "control", render)
        await serve_metrics_port(
            self._options,
            has_started=lambda: cluster is None or cluster.has_joined,
            why_unready=why_unready,
            metrics=metrics,
        )

    async def leave(self, controller: Controller) -> None:
        """A cluster's workers go on serving, for the next control to adopt. Under `trimaran serve` they stop."""
        self._unready_reason = "stopping"
        if self._cluster and self._options.part:
            return
        await controller.stop()
        if self._cluster:
            await self._cluster.stop_agents()


def _why_node_is_unready(controller: Controller, node_id: str) -> str:
    """A new node first loads its share of what is served, so an upgrade stops at a node that cannot."""
    if node_id not in controller.placer.nodes or controller.state.changed_models:
        return "control has not placed instances on this node yet"
    loading = {
        revision.model
        for revision in controller.state.revisions.values()
        if revision.phase == SERVING
        for instance in revision.instances
        if instance.spec.node == node_id and not instance.has_been_ready
    }
    return f"loading {', '.join(sorted(loading))}" if loading else ""
