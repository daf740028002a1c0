"""The client side of the control API."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from trimaran.model.errors import Code, ServingError, unavailable
from trimaran.wire.proto import control_pb2

logger = logging.getLogger(__name__)

SERVICE = control_pb2.DESCRIPTOR.services_by_name["Control"]
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # An error travels in a trailer, and may hold a model's traceback.
    ("grpc.max_metadata_size", 8 * 1024 * 1024),
    ("grpc.absolute_max_metadata_size", 8 * 1024 * 1024),
]
# Trailing metadata that tells control's own errors from the transport's.
ERROR_MARK = "trimaran-error"
_RETRY_MS = 50


class ControlClient:
    def __init__(self, socket_path: Path) -> None:
        backoff = [("grpc.initial_reconnect_backoff_ms", _RETRY_MS), ("grpc.max_reconnect_backoff_ms", 4 * _RETRY_MS)]
        self._channel = grpc.aio.insecure_channel(f"unix:{socket_path}", [*CHANNEL_OPTIONS, *backoff])
        self._report_is_stale = asyncio.Event()

    async def call(self, method: str, request: Message) -> Any:
        """Raises the ServingError that control raised, or UNAVAILABLE while control is away."""
        response_type = GetMessageClass(SERVICE.methods_by_name[method].output_type)
        stub: grpc.aio.UnaryUnaryMultiCallable[Message, Message] = self._channel.unary_unary(
            f"/{SERVICE.full_name}/{method}", type(request).SerializeToString, response_type.FromString
        )
        try:
            return await stub(request)
        except grpc.aio.AioRpcError as error:
            if not any(key == ERROR_MARK for key, _ in error.trailing_metadata() or ()):
                raise unavailable("model control is not running at the moment; try again shortly") from None
            raise ServingError(Code(error.code().value[0]), error.details() or "") from None

    async def follow(
        self, apply: Callable[[control_pb2.Catalog], None], report: Callable[[], control_pb2.Report]
    ) -> NoReturn:
        """Apply each catalog and report back, for ever, across restarts of control."""
        stub: grpc.aio.StreamStreamMultiCallable[Any, control_pb2.Catalog] = self._channel.stream_stream(
            f"/{SERVICE.full_name}/Follow", control_pb2.Report.SerializeToString, control_pb2.Catalog.FromString
        )
        applied = control_pb2.Report()

        async def send_reports(stream: grpc.aio.StreamStreamCall[Any, control_pb2.Catalog]) -> None:
            while True:
                self._report_is_stale.clear()
                message = report()
                message.MergeFrom(applied)
                await stream.write(message)
                await self._report_is_stale.wait()

        while True:
            stream = stub(wait_for_ready=True)
            reporter = asyncio.create_task(send_reports(stream))
            try:
                async for catalog in stream:
                    apply(catalog)
                    applied.epoch, applied.number = catalog.epoch, catalog.number
                    self.report_soon()
            except grpc.aio.AioRpcError as error:
                logger.debug("lost control (%s); serving from the last catalog", error.details())
            finally:
                stream.cancel()
                reporter.cancel()
                await asyncio.gather(reporter, return_exceptions=True)
            await asyncio.sleep(_RETRY_MS / 1000)

    def report_soon(self) -> None:
        self._report_is_stale.set()

    async def close(self) -> None:
        await self._channel.close()
