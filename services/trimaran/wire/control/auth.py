"""Keeps the control API from callers that lack the cluster's secret, which itself never travels.

Before each call the caller greets control, and gets a challenge and control's own proof. The call then carries a
signature of that challenge and its method, which is good once. All of it is metadata, so no stranger's message is read.
"""

import os
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from hmac import compare_digest
from time import monotonic
from typing import Any

import grpc

from trimaran.model.errors import Code, ServingError, unavailable
from trimaran.model.options import ServerOptions
from trimaran.wire import addresses
from trimaran.wire.security.credentials import Credentials

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # gRPC's own threads answer pings, so only a frozen peer or a cut connection misses one, not a busy event loop.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 6000),
    ("grpc.http2.ping_timeout_ms", 6000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]
_SERVER_OPTIONS = [
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server_handshake_timeout_ms", 5000),
    ("grpc.so_reuseport", 0),
]
# Trailing metadata that tells control's own errors from the transport's.
ERROR_MARK = "trimaran-error"

_GREET = "/trimaran.control.v1.Guard/Greet"
_GREETING, _PROOF = "trimaran-greeting-bin", "trimaran-proof-bin"
_SIZE = 32  # of a challenge, and of a signature
_GREETING_TIMEOUT_S = 10
_CHALLENGE_LIFE_S = 60
_MAX_CHALLENGES = 65_536
_REFUSED = "control refuses a caller without the cluster's secret; give both the same --cluster-secret-file"

Metadata = tuple[tuple[str, bytes], ...]


async def open_control_ports(
    handlers: Sequence[grpc.GenericRpcHandler], options: ServerOptions
) -> list[grpc.aio.Server]:
    """The private Unix socket, and in a cluster the port of --control-address. Each is open while it is referred to."""
    wanted = [f"{addresses.UNIX}{options.control_socket}"]
    if options.mesh.control_address:
        wanted.append(addresses.to_bind(options.mesh.control_address, options.mesh.advertise_address))
    return [await open_control_port(handlers, address, Credentials.read(options.mesh)) for address in wanted]


async def open_control_port(
    handlers: Sequence[grpc.GenericRpcHandler], address: str, credentials: Credentials
) -> grpc.aio.Server:
    """A started server. A Unix socket is guarded by its folder's permissions. Raises ServingError."""
    is_local = addresses.is_unix(address)
    if not is_local:
        credentials.require_secret()
    interceptors = [] if is_local else [_AuthInterceptor(credentials)]
    server = grpc.aio.server(handlers=handlers, interceptors=interceptors, options=[*CHANNEL_OPTIONS, *_SERVER_OPTIONS])
    try:
        if not is_local and credentials.uses_tls:
            from trimaran.wire.security.grpcio_tls import grpcio_credentials  # noqa: PLC0415 (it imports ssl)

            server.add_secure_port(address, grpcio_credentials(credentials.identity()))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise unavailable(f"control cannot listen on {address}; is the port in use? See --control-address") from None
    await server.start()
    return server


async def obtain_proof(channel: grpc.aio.Channel, credentials: Credentials, method: str, *, wait: bool) -> Metadata:
    """The metadata for one call. Raises AioRpcError, or ServingError if whoever answered does not know the secret."""
    ours = os.urandom(_SIZE)
    greet: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_GREET)
    metadata = ((_GREETING, ours + credentials.sign(b"greeting", ours)),)
    reply = await greet(b"", metadata=metadata, wait_for_ready=wait, timeout=_GREETING_TIMEOUT_S)
    challenge, proof = reply[:_SIZE], reply[_SIZE:]
    if not compare_digest(proof, credentials.sign(b"control", ours, challenge)):
        raise ServingError(Code.PERMISSION_DENIED, "what answers at --control-address lacks the cluster's secret")
    return ((_PROOF, challenge + credentials.sign(b"call", challenge, method.encode())),)


class _AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, credentials: Credentials) -> None:
        self._sign = credentials.sign
        self._challenges: OrderedDict[bytes, float] = OrderedDict()  # unused, each with the time at which it lapses

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        key = _GREETING if details.method == _GREET else _PROOF
        value = next((value for name, value in details.invocation_metadata if name == key), b"")
        assert isinstance(value, bytes)
        number, signature = value[:_SIZE], value[_SIZE:]
        if details.method == _GREET:
            if compare_digest(signature, self._sign(b"greeting", number)):
                return self._challenge(number)
        elif compare_digest(signature, self._sign(b"call", number, details.method.encode())) and self._use(number):
            return await continuation(details)
        return grpc.stream_unary_rpc_method_handler(_refuse)

    def _challenge(self, theirs: bytes) -> "grpc.RpcMethodHandler[Any, Any]":
        challenge = os.urandom(_SIZE)
        self._challenges[challenge] = monotonic() + _CHALLENGE_LIFE_S
        if len(self._challenges) > _MAX_CHALLENGES:
            self._challenges.popitem(last=False)

        async def reply(_requests: object, _context: object) -> bytes:
            return challenge + self._sign(b"control", theirs, challenge)

        return grpc.stream_unary_rpc_method_handler(reply)

    def _use(self, challenge: bytes) -> bool:
        return self._challenges.pop(challenge, 0) > monotonic()


async def _refuse(_requests: object, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
    await context.abort(grpc.StatusCode.PERMISSION_DENIED, _REFUSED, ((ERROR_MARK, "1"),))
