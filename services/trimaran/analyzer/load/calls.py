"""What the clients of each protocol have in common."""

from collections.abc import Callable
from typing import Any, Protocol

from trimaran.analyzer.rows import Row

TIMED_OUT = "no answer within --timeout"


class Call:
    """One request. Times are those of `time.monotonic`."""

    __slots__ = ("body", "due_s", "first_s", "json_bytes", "responses", "sent_s", "status", "subject")

    def __init__(self, due_s: float, sent_s: float, subject: Any = None) -> None:
        self.due_s = due_s
        self.sent_s = sent_s
        self.subject = subject  # the sender's own
        # Only on a stream:
        self.first_s = 0.0
        self.responses = 0
        # Only over HTTP:
        self.status = 0
        self.body: list[bytes] = []
        self.json_bytes: int | None = None


OnEnd = Callable[[Call, str], None]  # with the error, which is empty for an answer


class LoadClient(Protocol):
    """Sends when told to, however many calls are open. Each call ends once, and never inside `send`."""

    def encode(self, row: Row) -> bytes: ...

    async def connect(self, calls: int) -> None:
        """Gets ready for so many at once, so that they do not pay for it. Raises ServingError."""

    def send(self, message: bytes, call: Call) -> None: ...

    def expire(self, sent_before_s: float) -> None:
        """Ends the calls that are older."""

    def close(self) -> None:
        """Open calls are dropped, and do not end."""
