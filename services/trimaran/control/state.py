"""Everything that control knows. It is saved before it is acted on, so that a restarted control carries on."""

from pathlib import Path

import msgspec
from msgspec import Struct, field

from trimaran.wire.proto import control_pb2
from trimaran.wire.proto.model_config_pb2 import ModelConfig

INSPECTING = control_pb2.Revision.PHASE_INSPECTING
LOADING = control_pb2.Revision.PHASE_LOADING
SERVING = control_pb2.Revision.PHASE_SERVING
DRAINING = control_pb2.Revision.PHASE_DRAINING


class Place(Struct, frozen=True):
    """One instance that a config asks for."""

    name: str
    group: int
    kind: str
    device_id: int


class Slot(Struct, eq=False):
    """A place, and the worker that fills it now. Times are on the monotonic clock."""

    place: Place
    threads: int
    worker_id: str = ""  # empty while it waits for a replacement
    report: int = control_pb2.WorkerReport.STATE_STARTING
    retiring: bool = False
    is_proven: bool = False  # a worker has been ready here, so one that dies is replaced
    problem: str = ""  # why its last worker did not become ready
    deaths: int = 0  # in quick succession
    ready_since_s: float | None = None
    start_at_s: float = 0
    kill_at_s: float | None = None

    @property
    def is_ready(self) -> bool:
        return bool(self.worker_id) and self.report == control_pb2.WorkerReport.STATE_READY


class Revision(Struct, eq=False):
    id: int
    model: str
    version: int
    phase: int
    folder: str
    digest: str
    config_bytes: bytes
    settings_json: str = "{}"
    labels: dict[str, list[str]] = field(default_factory=dict)
    slots: list[Slot] = field(default_factory=list)
    completed_config_json: str = ""  # what the inspecting worker reported
    load_duration_s: float = 0

    @property
    def config(self) -> ModelConfig:
        return ModelConfig.FromString(self.config_bytes)

    @property
    def unready_reason(self) -> str:
        if not self.slots or any(slot.is_ready for slot in self.slots):
            return ""
        problem = next((slot.problem for slot in self.slots if slot.problem), "")
        return f"its instances died, and replacements fail: {problem}" if problem else "its instances are restarting"


class Absence(Struct):
    """Why a model is not served."""

    reason: str
    versions: list[int]


class Region(Struct):
    key: str
    offset: int
    byte_size: int
    cuda_handle: bytes = b""
    device_id: int = 0


class State(Struct):
    epoch: int = 0
    last_id: int = 0
    revisions: dict[int, Revision] = field(default_factory=dict)
    dismissed: list[str] = field(default_factory=list)  # workers that belong to no revision any more
    absences: dict[str, Absence] = field(default_factory=dict)
    requested: set[str] = field(default_factory=set)  # loaded in their own right, not only as an ensemble's step
    overridden: set[str] = field(default_factory=set)  # loaded with a config from the load call
    started: bool = False
    missing: set[str] = field(default_factory=set)
    regions: dict[str, Region] = field(default_factory=dict)
    log_settings: dict[str, bool | int | str] = field(default_factory=dict)
    trace_settings: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    def new_id(self) -> int:
        self.last_id += 1
        return self.last_id

    def serving(self, model: str) -> dict[int, Revision]:
        """By version, ascending."""
        found = (each for each in self.revisions.values() if each.model == model and each.phase == SERVING)
        return {revision.version: revision for revision in sorted(found, key=lambda each: each.version)}

    def slots(self) -> list[tuple[Revision, Slot]]:
        return [(revision, slot) for revision in self.revisions.values() for slot in revision.slots]

    def save(self, file: Path) -> None:
        draft = file.with_suffix(".draft")
        draft.write_bytes(msgspec.msgpack.encode(self))
        draft.replace(file)

    @classmethod
    def restore(cls, file: Path) -> "State":
        state = msgspec.msgpack.decode(file.read_bytes(), type=cls) if file.exists() else cls()
        state.epoch += 1
        return state
