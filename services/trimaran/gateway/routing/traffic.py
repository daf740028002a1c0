"""The way of a request whose model's traffic is split between versions, or copied to a shadow."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from random import random
from typing import Protocol

from msgspec.structs import replace

from trimaran.gateway.routing.models import Models, ModelVersion
from trimaran.gateway.routing.schedulers import SchedulerClient
from trimaran.model.errors import ServingError
from trimaran.model.request import Request, Response
from trimaran.wire.links.scheduler_links import Call

# Beyond these a gateway makes no copies for a model, so a shadow that is slow or stuck piles up nothing.
MAX_OPEN_COPIES = 16
MAX_COPIED_BYTES = 64 * 1024 * 1024


class ModelCall(Call, Protocol):
    """A call that names `model` in its answers."""

    model: ModelVersion


class TrafficSplitter:
    def __init__(self, models: Models, scheduler: SchedulerClient) -> None:
        self._models = models
        self._scheduler = scheduler
        self._open_copies: Counter[str] = Counter()  # by model
        self._copied_bytes: Counter[str] = Counter()

    def submit(self, model: ModelVersion, request: Request, call: ModelCall) -> int:
        """For a validated request that named no version of a model that `is_split`."""
        split = self._models.splits[model.name]
        if request.sequence_id:
            return self._scheduler.submit(request, _InSequence(call, self._models))
        if (shadow := split.shadow) and random() < split.shadow_share:
            inputs = [replace(tensor) for tensor in request.inputs]  # a scheduler in this process may reshape them
            copy = replace(request, inputs=inputs, revision=shadow.revision_id, any_version=False)
            copy.trace = None  # it runs after the trace has ended
            return self._scheduler.submit(request, _Shadowed(call, lambda: self._send_copy(shadow, copy)))
        return self._scheduler.submit(request, call)

    def _send_copy(self, shadow: ModelVersion, request: Request) -> None:
        name = shadow.name
        if self._open_copies[name] < MAX_OPEN_COPIES and self._copied_bytes[name] < MAX_COPIED_BYTES:
            with suppress(ServingError):
                shadow.signature.check(request)
                self._scheduler.submit(request, _ShadowCall(self._scheduler, lambda: self._count(name, request, -1)))
                self._count(name, request, 1)

    def _count(self, model: str, copy: Request, sign: int) -> None:
        self._open_copies[model] += sign
        self._copied_bytes[model] += sign * copy.size_bytes


class _InSequence:
    """A sequence stays with the version that it began on, which may not be the one that the shares pick today."""

    def __init__(self, call: ModelCall, models: Models) -> None:
        self._call = call
        self._models = models

    def respond(self, response: Response) -> None:
        self._call.model = self._models.by_revision.get(response.revision, self._call.model)
        self._call.respond(response)


class _Shadowed:
    """The copy leaves only after the real request has had its answer."""

    def __init__(self, call: Call, send_copy: Callable[[], None]) -> None:
        self._call = call
        self._send_copy = send_copy

    def respond(self, response: Response) -> None:
        self._call.respond(response)
        if response.final and not response.failure:
            asyncio.get_running_loop().call_soon(self._send_copy)


class _ShadowCall:
    """Drops its answers. It knows nothing of the client, or of the client's shared memory."""

    def __init__(self, scheduler: SchedulerClient, ended: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._ended = ended

    def respond(self, response: Response) -> None:
        if response.final:
            self._ended()
        else:
            self._scheduler.credit(response.call, response.credit_bytes)
