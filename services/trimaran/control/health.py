"""The layers of the deep health report that only control can see: repository and device."""

import asyncio
from collections.abc import Iterator, Mapping

from trimaran.cluster.launcher import Launcher
from trimaran.control.loading.loader import Loader
from trimaran.control.revision import InstanceSpec, Revision
from trimaran.control.state import State
from trimaran.host.nvml import Memory
from trimaran.wire.proto.control_pb2 import HealthRequest, HealthResponse
from trimaran.wire.tasks import spawn

_Check = HealthResponse.Check
_TIMEOUT_S = 1  # a gateway waits a little longer than this for control


class HealthChecks:
    """Calls share each reading in progress, so a store or a driver that hangs is asked only once."""

    def __init__(self, state: State, launcher: Launcher, loader: Loader) -> None:
        self._state = state
        self._launcher = launcher
        self._loader = loader
        self._listing: asyncio.Task[object] | None = None
        self._gpu_readings: dict[str, asyncio.Task[Mapping[int, Memory]]] = {}  # by node

    async def answer(self, request: HealthRequest) -> HealthResponse:
        revisions = self._state.of(request.model) if request.model else list(self._state.revisions.values())
        nodes = {instance.spec.node for each in revisions for instance in each.instances if instance.spec.kind == "GPU"}
        self._gpu_readings = {node: task for node, task in self._gpu_readings.items() if not task.done()}
        for node in nodes - self._gpu_readings.keys():
            self._gpu_readings[node] = spawn(self._read_gpus(node))
        readings = {node: self._gpu_readings[node] for node in nodes}
        if self._listing is None or self._listing.done():
            self._listing = spawn(self._loader.in_repositories())
        listing = self._listing
        await asyncio.wait([listing, *readings.values()], timeout=_TIMEOUT_S)
        gpus = {node: task.result() for node, task in readings.items() if task.done()}
        devices = [self._devices(revision, gpus) for revision in revisions]
        return HealthResponse(checks=[*self._repositories(listing.done(), request.model), *devices])

    async def _read_gpus(self, node: str) -> Mapping[int, Memory]:
        try:
            return await self._launcher.gpu_memories(node)
        except TimeoutError:
            return {}

    def _repositories(self, has_listed: bool, model: str) -> Iterator[_Check]:
        for location, error in self._loader.repositories.errors.items():
            detail = error or ("readable" if has_listed else "readable when last listed; listing is slow now")
            yield _Check(layer="repository", subject=location, is_healthy=not error, detail=detail)
        for name, failure in self._state.failures.items():
            if model in ("", name):
                yield _Check(layer="repository", subject=name, detail=f"its last load failed: {failure}")

    def _devices(self, revision: Revision, gpus: Mapping[str, Mapping[int, Memory]]) -> _Check:
        states = dict(self._device(instance.spec, gpus) for instance in revision.instances)
        detail = "; ".join(states) or "it occupies none"
        return _Check(layer="device", revision=revision.id, is_healthy=all(states.values()), detail=detail)

    def _device(self, spec: InstanceSpec, gpus: Mapping[str, Mapping[int, Memory]]) -> tuple[str, bool]:
        node = self._launcher.nodes.get(spec.node)
        if node is None:
            return "an instance waits for a node", False
        if spec.kind != "GPU":
            return f"{'CPU' if spec.kind == 'CPU' else 'its own choice of device'} on {node.name}", True
        if spec.device_id not in gpus.get(spec.node, {}):
            return f"GPU {spec.device_id} on {node.name} does not answer", False
        return f"GPU {spec.device_id} on {node.name}", True
