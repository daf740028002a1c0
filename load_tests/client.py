"""An HTTP client that sends when told to, however many calls are open, and checks every answer by value."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from itertools import cycle

import httptools
import numpy as np

from load_tests.calls import TOLERANCE
from load_tests.models import Question
from load_tests.servers import HOST, BenchmarkError
from trimaran.analyzer.binary_http import http_request
from trimaran.model.tensor import Array, from_array

_PATIENCE_S = 60

OnEnd = Callable[[bool], None]  # True for the right answer, False for a refusal


@dataclass(frozen=True)
class Exchange:
    """A request's bytes, and the one output that must come back."""

    message: bytes
    expected: Array
    tolerance: float = TOLERANCE

    @classmethod
    def of(cls, model: str, question: Question, **parameters: bool | int) -> "Exchange":
        headers, body = http_request([from_array(*each) for each in question.inputs.items()], **parameters)
        headers |= {"Host": HOST, "Content-Length": str(len(body))}
        lines = [f"POST /v2/models/{model}/infer HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        (expected,) = question.expected.values()
        return cls("\r\n".join([*lines, "", ""]).encode() + body, expected.ravel())

    def is_answered_by(self, body: bytes) -> bool:
        if not body[: -self.expected.nbytes].endswith(b"}"):  # the JSON header
            return False
        received = np.frombuffer(body[-self.expected.nbytes :], self.expected.dtype)
        return bool(np.abs(received - self.expected).max() <= self.tolerance)


class Client:
    """Each open call has a connection of its own."""

    def __init__(self, port: int) -> None:
        self.open_calls = 0
        self.idle: list[_Connection] = []
        self.connections: set[_Connection] = set()
        self.fault: str | None = None
        self._port = port
        self._dialling: set[asyncio.Task[None]] = set()

    async def connect(self) -> "_Connection":
        _, connection = await asyncio.get_running_loop().create_connection(lambda: _Connection(self), HOST, self._port)
        return connection

    def send(self, exchange: Exchange, on_end: OnEnd) -> None:
        self.open_calls += 1
        if self.idle:
            self.idle.pop().send(exchange, on_end)
        else:
            task = asyncio.create_task(self._connect_and_send(exchange, on_end))
            self._dialling.add(task)
            task.add_done_callback(self._dialling.discard)

    async def until(self, condition: Callable[[], bool]) -> None:
        """Raises BenchmarkError if any call has gone wrong."""
        deadline = time.monotonic() + _PATIENCE_S
        while not self.fault and not condition():
            if time.monotonic() > deadline:
                raise BenchmarkError(f"{self.open_calls} calls are still open after {_PATIENCE_S} s")
            await asyncio.sleep(0.01)
        if self.fault:
            raise BenchmarkError(self.fault)

    async def offer(self, exchanges: Sequence[Exchange], times_s: Sequence[float]) -> Array:
        """Open loop. Returns each call's latency in seconds, from when it was due; infinity if it was refused."""
        latencies_s = np.full(len(times_s), np.inf)
        started = time.monotonic()

        def recorder(index: int) -> OnEnd:
            def record(answered: bool) -> None:
                if answered:
                    latencies_s[index] = time.monotonic() - started - times_s[index]

            return record

        for (index, due_s), exchange in zip(enumerate(times_s), cycle(exchanges)):
            if (early_s := started + due_s - time.monotonic()) > 0:
                await asyncio.sleep(max(early_s, 0.001))  # the loop's timers are no finer
            self.send(exchange, recorder(index))
        await self.until(lambda: not self.open_calls)
        return latencies_s

    async def _connect_and_send(self, exchange: Exchange, on_end: OnEnd) -> None:
        try:
            (await self.connect()).send(exchange, on_end)
        except OSError as error:
            self.fault = f"cannot open another connection: {error}"


class ClosedLoop:
    """Each answer sends the exchange whose turn it is."""

    def __init__(self, client: Client) -> None:
        self.turns: deque[Exchange] = deque()
        self.answers = 0
        self._client = client

    async def grow_to(self, open_calls: int) -> None:
        while self._client.open_calls < open_calls:
            self._client.idle.append(await self._client.connect())
            self._send()

    def _send(self) -> None:
        self.turns.rotate(-1)
        self._client.send(self.turns[-1], self._ended)

    def _ended(self, answered: bool) -> None:
        if not answered:
            self._client.fault = "a request was refused"
        self.answers += 1
        self._send()


@asynccontextmanager
async def connected(port: int, connections: int) -> AsyncIterator[Client]:
    """The connections are opened beforehand, so that a burst does not pay for them."""
    client = Client(port)
    try:
        client.idle += [await client.connect() for _ in range(connections)]
        yield client
    finally:
        for connection in list(client.connections):
            connection.transport.close()


class _Connection(asyncio.Protocol):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._parser = httptools.HttpResponseParser(self)
        self._call: tuple[Exchange, OnEnd] | None = None
        self._body = b""

    def send(self, exchange: Exchange, on_end: OnEnd) -> None:
        self._call, self._body = (exchange, on_end), b""
        self.transport.write(exchange.message)

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._client.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._client.connections.discard(self)
        if self._call:
            self._client.fault = f"the server closed a connection without answering: {error}"
        elif self in self._client.idle:
            self._client.idle.remove(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        assert self._call
        (exchange, on_end), self._call = self._call, None
        status = self._parser.get_status_code()
        answered = status == HTTPStatus.OK and exchange.is_answered_by(self._body)
        if not answered and status != HTTPStatus.SERVICE_UNAVAILABLE:
            self._client.fault = f"a wrong answer, with status {status}: {self._body[:300]!r}"
        self._client.open_calls -= 1
        self._client.idle.append(self)
        on_end(answered)
