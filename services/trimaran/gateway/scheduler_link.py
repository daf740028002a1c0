"""The gateway's link to the scheduler, and the calls that are open on it."""

import asyncio
import logging
from itertools import count
from pathlib import Path
from typing import Any, NoReturn, Protocol

from trimaran.model.errors import ServingError, internal, unavailable
from trimaran.model.request import Request, Response, failed
from trimaran.model.tensor import BULK_BYTES
from trimaran.wire.link import Link
from trimaran.wire.messages import LINK_VERSION, Answer, AnyQuestion, Cancel, Credit, Hello, Message
from trimaran.wire.questions import Questions

logger = logging.getLogger(__name__)

_REDIAL_S = 0.02
_MOST_UNSENT_BYTES = 2**30


class Call(Protocol):
    """A client's request while the scheduler has it."""

    def respond(self, response: Response) -> None:
        """Raises ServingError if the response cannot be sent as the client asked. A failure then takes its place."""


class SchedulerLink:
    def __init__(self, socket_path: Path) -> None:
        self._socket_path = socket_path
        self._link: Link | None = None
        self._calls: dict[int, Call] = {}
        self._numbers = count(1)
        self._questions = Questions()
        self._lost = asyncio.Event()
        self.has_connected = asyncio.Event()

    async def keep_connected(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            self._lost.clear()
            try:
                _, link = await loop.create_unix_connection(lambda: Link(self), str(self._socket_path))
            except (FileNotFoundError, ConnectionError):
                await asyncio.sleep(_REDIAL_S)
                continue
            link.send(Hello(LINK_VERSION, "gateway"))
            self._link = link
            self.has_connected.set()
            await self._lost.wait()
            self._link = None

    def submit(self, request: Request, call: Call) -> int:
        """Returns the call's number. Raises ServingError; otherwise the call gets a final response, in a later turn."""
        link = self._link
        if link is None:
            raise _away()
        if request.size_bytes >= BULK_BYTES and link.unsent_bytes > _MOST_UNSENT_BYTES:
            raise unavailable("the server is overloaded: requests arrive faster than it can queue them; try again")
        request.call = number = next(self._numbers)
        self._calls[number] = call
        link.send(request)
        return number

    def cancel(self, number: int) -> None:
        """The call hears no more. Does nothing if it has ended."""
        if self._calls.pop(number, None) is not None and self._link:
            self._link.send(Cancel(number))

    def credit(self, number: int, size_bytes: int) -> None:
        if self._link and number in self._calls:
            self._link.send(Credit(number, size_bytes))

    async def ask(self, question: AnyQuestion) -> Any:
        if self._link is None:
            raise _away()
        return await self._questions.ask(self._link.send, question)

    def receive(self, messages: list[Message]) -> None:
        calls = self._calls
        for message in messages:
            if type(message) is Response:
                call = calls.pop(message.call, None) if message.final else calls.get(message.call)
                if call is not None:
                    try:
                        call.respond(message)
                    except Exception as error:
                        self.cancel(message.call)
                        call.respond(failed(message.call, as_serving_error(error).failure))
            elif type(message) is Answer:
                self._questions.resolve(message)

    def disconnected(self) -> None:
        self._link = None
        self._lost.set()
        error = unavailable("the scheduler stopped while it held the request, and is being restarted; try again")
        self._questions.fail_all(error)
        self.receive([failed(number, error.failure) for number in self._calls])


def as_serving_error(error: Exception) -> ServingError:
    """A fault of ours is logged, and ends only the call that met it."""
    if isinstance(error, ServingError):
        return error
    logger.error("a call failed unexpectedly", exc_info=error)
    return internal(f"the gateway failed with {type(error).__name__}; the server's log has the details")


def _away() -> ServingError:
    return unavailable("Server not ready: the scheduler is starting; try again shortly")
