"""The control process, and the control API that it serves."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from trimaran.control.activity import RecentActivity
from trimaran.control.controller import Controller, Follower
from trimaran.control.health import HealthChecks
from trimaran.control.hosts import Hosts
from trimaran.control.loading.loader import Loader
from trimaran.control.loading.model_control import ModelControl
from trimaran.control.metrics import ControlMetrics
from trimaran.control.scaling.scaler import Scaler
from trimaran.control.state import Region
from trimaran.control.status import Status
from trimaran.control.storage.last_good import LastGoodStore
from trimaran.control.storage.wanted import WantedState
from trimaran.control.traffic.canaries import Canaries
from trimaran.control.traffic.probes import ProbeResults
from trimaran.control.traffic.rollouts import Rollouts
from trimaran.model.errors import Code, ServingError
from trimaran.model.options import ServerOptions
from trimaran.telemetry.logs import Logs
from trimaran.wire.control.auth import ERROR_MARK, open_control_ports
from trimaran.wire.control.client import SERVICE
from trimaran.wire.proto import control_pb2
from trimaran.wire.tasks import until_terminated

_Calls = dict[str, Callable[[Any], Awaitable[Any]]]
_MAX_TENANT_REGIONS = 1024  # each takes a descriptor in every gateway, and an entry in every catalog


async def serve(options: ServerOptions, logs: Logs) -> None:
    wanted = WantedState(options)  # first, as it locks --state-dir
    hosts = Hosts(options)
    controller = Controller(options, hosts.launcher, wanted)
    state = controller.state
    last_good = LastGoodStore(state, wanted, options)
    activity = RecentActivity(lambda revision: revision in state.revisions)
    probes = ProbeResults(controller)
    canaries = Canaries(controller, last_good, activity, probes)
    loader = Loader(controller, last_good, canaries.admit)
    models = ModelControl(controller, loader, last_good)
    scaler = Scaler(controller, loader, activity)
    rollouts = Rollouts(controller, canaries, last_good, models.reload)
    logs.apply(state.log_settings)

    calls: _Calls = {
        "Index": models.answer_index,
        "Load": models.answer_load,
        "Unload": models.answer_unload,
        "Scale": scaler.answer_scale,
        "Wake": scaler.answer_wake,
        "Rollout": rollouts.answer,
        "Status": Status(controller, loader, activity, rollouts).answer,
        "Health": HealthChecks(state, hosts.launcher, loader).answer,
        "ReportActivity": activity.receive_report,
        "ReportProbes": probes.receive_report,
        **hosts.calls(controller),
    }
    _ports = await open_control_ports([_ControlApi(controller, logs, calls).handler], options)
    await hosts.open_probes(ControlMetrics(controller, rollouts, probes).render)
    try:
        await until_terminated(controller.connect(), models.run(), scaler.run(), canaries.run())
    finally:
        await hosts.leave(controller)


def check_region_limit(name: str, registered: Iterable[str]) -> None:
    """With authentication, gateways put `TENANT/` before each name. Without it, every caller is an admin."""
    prefix = name[: name.find("/") + 1]
    if prefix and sum(each.startswith(prefix) for each in registered) >= _MAX_TENANT_REGIONS:
        problem = f"a tenant may have {_MAX_TENANT_REGIONS} shared memory regions; unregister some, or use offsets"
        raise ServingError(Code.RESOURCE_EXHAUSTED, problem)


class _ControlApi:
    def __init__(self, controller: Controller, logs: Logs, features: _Calls) -> None:
        self._controller = controller
        self._state = controller.state
        self._logs = logs
        calls: _Calls = {
            **features,
            "RegisterRegion": self._register_region,
            "UnregisterRegion": self._unregister_region,
            "UpdateLogSettings": self._update_log_settings,
            "UpdateTraceSettings": self._update_trace_settings,
        }
        methods = {name: _unary(name, call) for name, call in calls.items()}
        methods["Follow"] = grpc.stream_stream_rpc_method_handler(
            self._follow, control_pb2.Report.FromString, control_pb2.Catalog.SerializeToString
        )
        self.handler = grpc.method_handlers_generic_handler(SERVICE.full_name, methods)

    async def _follow(
        self, reports: AsyncIterator[control_pb2.Report], _context: object
    ) -> AsyncIterator[control_pb2.Catalog]:
        controller, follower = self._controller, Follower()
        controller.receive_report(follower, await anext(reports))

        async def listen() -> None:
            async for report in reports:
                controller.receive_report(follower, report)

        listener = asyncio.create_task(listen())
        try:
            async for catalog in controller.catalogs():
                yield catalog
        finally:
            listener.cancel()
            controller.remove_follower(follower)

    async def _register_region(self, region: control_pb2.Region) -> None:
        if region.name in self._state.regions:
            raise ServingError(
                Code.ALREADY_EXISTS, f"shared memory region '{region.name}' already in manager; unregister it first"
            )
        check_region_limit(region.name, self._state.regions)
        stored = Region(region.key, region.offset, region.byte_size, region.cuda_handle, region.device_id)
        self._state.set_region(region.name, stored)
        await self._controller.applied()

    async def _unregister_region(self, request: control_pb2.UnregisterRegionRequest) -> None:
        for name, region in list(self._state.regions.items()):
            if request.name in ("", name) and request.is_cuda == bool(region.cuda_handle):
                self._state.set_region(name, None)
        await self._controller.applied()

    async def _update_log_settings(self, update: control_pb2.LogSettingsUpdate) -> None:
        self._state.update_log_settings(json.loads(update.settings_json))
        self._logs.apply(self._state.log_settings)
        await self._controller.applied()

    async def _update_trace_settings(self, update: control_pb2.TraceSettingsUpdate) -> None:
        changes = {name: list(setting.values) for name, setting in update.changes.settings.items()}
        self._state.update_trace_settings(update.model, changes)
        await self._controller.applied()


def _unary(name: str, call: Callable[[Any], Awaitable[Any]]) -> "grpc.RpcMethodHandler[Any, Any]":
    async def handle(request: Any, context: "grpc.aio.ServicerContext[Any, Any]") -> Any:
        try:
            # A change that has begun runs to its end, even if its caller has gone.
            return await asyncio.shield(call(request)) or control_pb2.Done()
        except ServingError as error:
            await context.abort(grpc.StatusCode[error.code.name], error.message, ((ERROR_MARK, "1"),))

    request_type = GetMessageClass(SERVICE.methods_by_name[name].input_type)
    return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString, lambda reply: reply.SerializeToString())
