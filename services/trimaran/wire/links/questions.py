"""Questions over a link, for a service that runs an event loop."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import Any

from trimaran.model.errors import ServingError
from trimaran.wire.messages import Answer, AnyQuestion, Message


class Questions:
    """The questions that were asked on one link and are not answered yet."""

    def __init__(self) -> None:
        self._calls = count(1)
        self._open: dict[int, asyncio.Future[Any]] = {}

    def __len__(self) -> int:
        return len(self._open)

    async def ask(self, send: Callable[[Message], None], question: AnyQuestion) -> Any:
        """The answer's value. Its failure is raised."""
        question.call = next(self._calls)
        future = self._open[question.call] = asyncio.get_running_loop().create_future()
        send(question)
        try:
            return await future
        finally:
            del self._open[question.call]

    def resolve(self, answer: Answer) -> None:
        future = self._open.get(answer.call)
        if future is None or future.done():
            return
        if answer.failure:
            future.set_exception(answer.failure.error())
        else:
            future.set_result(answer.value)

    def fail_all(self, error: ServingError) -> None:
        for call in self._open:
            self.resolve(Answer(call, failure=error.failure))
