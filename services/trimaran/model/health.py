"""What one service has found out about one layer of a revision."""

from typing import Literal

from msgspec import Struct

Status = Literal["ok", "degraded", "failing", "unknown"]


class Finding(Struct, frozen=True):
    revision: int
    layer: str
    status: Status
    detail: str
