"""SageMaker's port: the routes of its containers, for one model and for many."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from trimaran.gateway.access.callers import Need
from trimaran.gateway.core import Gateway
from trimaran.gateway.http.call import HttpInference
from trimaran.gateway.http.connection import HttpConnection
from trimaran.gateway.http.errors import HttpError
from trimaran.gateway.http.infer import InferCall
from trimaran.gateway.http.json_codec import JsonReader
from trimaran.gateway.http.manage import HttpManagement
from trimaran.gateway.http.on_demand import loading_first
from trimaran.gateway.http.request import HttpRequest
from trimaran.gateway.http.router import GET, POST, Naming, Route, answers_json
from trimaran.gateway.management.api import Management
from trimaran.gateway.platforms.hosted import default_model, note_json_size
from trimaran.gateway.platforms.sagemaker_repository import Shelf
from trimaran.model.errors import Code, ServingError, invalid
from trimaran.wire.proto import inference_pb2 as pb

_MODEL = "/models/(?P<model>[^/]+)"
_OUT_OF_MEMORY = ("out of memory", "failed to allocate memory", "memoryerror", "no space left")


class _Load(Struct):
    model_name: str
    url: str


_read_load = JsonReader(_Load, "model_name").read


class _Invocation(InferCall):
    binary_headers = b"Content-Type: application/vnd.sagemaker-triton.binary+json;json-header-size=%d\r\n"


def routes(gateway: Gateway) -> list[Route]:
    options, manage, many = gateway.options.sagemaker, HttpManagement(gateway), _ManyModels(gateway)
    infer = loading_first(gateway.on_demand, partial(_Invocation.infer, HttpInference(gateway)))

    def invoke(connection: HttpConnection, http: HttpRequest, name: str) -> None:
        note_json_size(http)
        infer(connection, http, name, "")

    def model(_: HttpRequest) -> str:
        return default_model(gateway, options.default_model, "set SAGEMAKER_TRITON_DEFAULT_MODEL_NAME")

    ping = answers_json(manage.live if options.ping_mode == "live" else manage.ready)
    infers = partial(Route, POST, need=Need.INFER, category="inference")
    manages = partial(Route, category="model-repository")
    return [
        infers("/invocations", invoke, model=model),
        infers(f"{_MODEL}/invoke", invoke, model=Naming.IN_PATH),
        Route((*GET, *POST), "/ping", ping, need=Need.NOTHING, model=Naming.NONE, category="health"),
        manages(GET, "/models", answers_json(many.list), need=Need.READ, model=Naming.LISTED),
        manages(POST, "/models", answers_json(many.load), need=Need.ADMIN, model=many.name_to_load),
        manages(GET, _MODEL, answers_json(many.show), need=Need.READ, model=Naming.IN_PATH),
        manages((b"DELETE",), _MODEL, answers_json(many.unload), need=Need.ADMIN, model=Naming.IN_PATH),
    ]


class _ManyModels:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._changing: set[str] = set()

    def name_to_load(self, http: HttpRequest) -> str:
        return self._read(http).model_name.encode(errors="backslashreplace").decode()

    async def list(self, http: HttpRequest) -> dict[str, Any]:
        urls = await asyncio.to_thread(self._shelf().urls)
        serves, may_use = self._gateway.models.serves, http.caller.may_use
        return {"models": [_entry(name, url) for name, url in urls.items() if serves(name) and may_use(name)]}

    async def show(self, _: HttpRequest, name: str) -> dict[str, str]:
        url = await asyncio.to_thread(self._shelf().url, name)
        if url is None or not self._gateway.models.serves(name):
            raise _not_loaded(name)
        return _entry(name, url)

    async def load(self, http: HttpRequest, name: str) -> None:
        shelf, models, url = self._shelf(), self._gateway.models, (await asyncio.to_thread(self._read, http)).url
        if not (url.startswith("/") and url.isprintable()):
            raise invalid("'url' must be the absolute path of a folder on the server")
        trusted = self._gateway.options.sagemaker.trusted_folder
        if not (trusted and Path(os.path.realpath(url)).is_relative_to(trusted)):
            self._gateway.guard.require_upload(http.caller)
        if models.serves(name) or name in models.catalog.loading:
            raise HttpError(409, f"model '{name}' is loaded already; unload it first")
        with self._alone(name):
            await self._remove(shelf, name)  # what is left of one that was unloaded by other means
            try:
                await asyncio.to_thread(shelf.add, name, url, models.serves)
                await Management(self._gateway).repository_model_load(pb.RepositoryModelLoadRequest(model_name=name))
            except ServingError as error:
                await self._remove(shelf, name)
                if error.code == Code.RESOURCE_EXHAUSTED or any(map(error.message.lower().count, _OUT_OF_MEMORY)):
                    raise HttpError(507, error.message) from None  # SageMaker then unloads another, and tries again
                raise

    async def unload(self, _: HttpRequest, name: str) -> None:
        shelf = self._shelf()
        with self._alone(name):
            if not await self._remove(shelf, name):
                raise _not_loaded(name)

    async def _remove(self, shelf: Shelf, name: str) -> bool:
        members = await asyncio.to_thread(shelf.members, name)
        for member in members:
            request = pb.RepositoryModelUnloadRequest(model_name=member)
            await Management(self._gateway).repository_model_unload(request)
        await asyncio.to_thread(shelf.remove, name)
        return bool(members)

    @contextmanager
    def _alone(self, name: str) -> Iterator[None]:
        if name in self._changing:
            raise HttpError(409, f"model '{name}' is being loaded or unloaded; try again shortly")
        self._changing.add(name)
        try:
            yield
        finally:
            self._changing.discard(name)

    def _read(self, http: HttpRequest) -> _Load:
        return _read_load(http.body, self._gateway.limits.max_json_depth)

    def _shelf(self) -> Shelf:
        if folder := self._gateway.options.sagemaker_shelf:
            return Shelf(folder)
        raise invalid("the multi-model routes need `trimaran serve` with --model-control-mode=explicit")


def _entry(name: str, url: str) -> dict[str, str]:
    return {"modelName": name, "modelUrl": url}


def _not_loaded(name: str) -> ServingError:
    return ServingError(Code.NOT_FOUND, f"model '{name}' is not loaded; POST /models loads it")
