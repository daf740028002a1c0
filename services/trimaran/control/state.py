"""Everything that control knows. It is saved before it is acted on, so that a restarted control carries on."""

from collections import Counter
from collections.abc import KeysView
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from trimaran.cluster.nodes import LOCAL_NODE_ID
from trimaran.model.settings import ModelSettings
from trimaran.wire.proto import control_pb2
from trimaran.wire.proto.model_config_pb2 import ModelConfig

INSPECTING = control_pb2.Revision.PHASE_INSPECTING
LOADING = control_pb2.Revision.PHASE_LOADING
CANDIDATE = control_pb2.Revision.PHASE_CANDIDATE
SERVING = control_pb2.Revision.PHASE_SERVING
DRAINING = control_pb2.Revision.PHASE_DRAINING

CRASH_LOOP_DEATHS = 3
_REMEMBERED_DEATHS = 8


class NodeDevice(NamedTuple):
    """A node's CPUs, or one of its GPUs."""

    node: str
    gpu_id: int | None = None


class Group(Struct, frozen=True):
    name: str
    kind: str
    count: int
    gpu_ids: tuple[int, ...] = ()  # of a GPU group; empty for all that a node has


class Needs(Struct, frozen=True):
    """The instances that a revision asks for, whatever nodes there are. An ensemble has no groups."""

    groups: tuple[Group, ...] = ()
    total: int | None = None  # in place of each group's count on each site
    pool: str | None = None
    threads: int | None = None
    gpu_bytes: int = 0  # for each instance on a GPU


class InstanceSpec(Struct, frozen=True):
    """One instance, and where it runs."""

    name: str
    group: int
    kind: str
    device_id: int
    node: str = LOCAL_NODE_ID

    @property
    def device(self) -> NodeDevice:
        return NodeDevice(self.node, self.device_id if self.kind == "GPU" else None)


class Instance(Struct, eq=False):
    """A place, and the worker that fills it now. Times are on the monotonic clock."""

    spec: InstanceSpec = field(name="place")
    threads: int
    worker_id: str = ""  # empty while it waits for a replacement
    report: int = control_pb2.WorkerReport.STATE_STARTING
    retiring: bool = False
    is_proposed: bool = field(
        default=True, name="is_tentative"
    )  # a call waits for it, and fails if its first worker does
    has_been_ready: bool = field(default=False, name="is_proven")  # a worker has been ready here
    failed_devices: list[NodeDevice] = field(
        default_factory=list, name="failed_sites"
    )  # where its workers did not load, while none ever has
    problem: str = ""  # why its last worker did not become ready
    is_excused: bool = False  # that was one death where others have loaded, which says little of the next
    deaths: int = 0  # in quick succession
    ready_since_s: float | None = None
    start_at_s: float = 0
    kill_at_s: float | None = None

    @property
    def is_ready(self) -> bool:
        return bool(self.worker_id) and self.report == control_pb2.WorkerReport.STATE_READY


class Death(Struct, frozen=True):
    worker_id: str
    cause: str  # completes "the worker ..."


class Revision(Struct, eq=False, dict=True):
    id: int
    model: str
    version: int
    phase: int
    folder: str
    digest: str
    config_bytes: bytes
    settings_json: str = "{}"
    labels: dict[str, list[str]] = field(default_factory=dict)
    recipe: str = ""  # a digest of its config and settings alone
    origin: str = ""  # see `ModelOrigin.address`; empty for an upload
    override: str = ""  # the config that its load call sent
    all_instances: list[Instance] = field(default_factory=list, name="slots")
    needs: Needs = Needs()
    next_needs: Needs | None = None  # what a call in progress asks for; they replace `needs` if it succeeds
    shortage: str = ""  # the kind of node that it lacks
    replaces: list[int] = field(default_factory=list)  # of a candidate: the revisions that drain if it is promoted
    completed_config_json: str = ""  # what the inspecting worker reported
    load_duration_s: float = 0
    restarts: int = 0
    deaths: list[Death] = field(default_factory=list)  # the last few

    @cached_property
    def config(self) -> ModelConfig:
        """Shared, so not to be edited."""
        return ModelConfig.FromString(self.config_bytes)

    @cached_property
    def settings(self) -> ModelSettings:
        return msgspec.json.decode(self.settings_json, type=ModelSettings)

    def configure(self, config: ModelConfig, settings: ModelSettings) -> None:
        self.config_bytes, self.settings_json = config.SerializeToString(), msgspec.json.encode(settings).decode()
        self.__dict__.clear()

    def note_death(self, worker_id: str, cause: str) -> None:
        self.restarts += 1
        self.deaths = [*self.deaths, Death(worker_id, cause)][-_REMEMBERED_DEATHS:]

    @property
    def last_death(self) -> str:
        return self.deaths[-1].cause if self.deaths else ""

    @property
    def instances(self) -> list[Instance]:
        return [instance for instance in self.all_instances if not instance.retiring]

    @property
    def is_crash_looping(self) -> bool:
        return any(instance.deaths >= CRASH_LOOP_DEATHS for instance in self.instances)

    @property
    def is_failing(self) -> bool:
        """Whether requests would wait for an instance in vain."""
        return bool(standing := self._standing) and all(
            instance.problem and not instance.is_excused for instance in standing
        )

    @property
    def unready_reason(self) -> str:
        """Empty also when it has been scaled to zero, and while it wakes."""
        if any(instance.is_ready for instance in self.instances):
            return ""
        if not (standing := self._standing):
            return self.shortage and f"it waits for {self.shortage}"
        if problem := next(
            (instance.problem for instance in standing if instance.problem and not instance.is_excused), ""
        ):
            return f"its instances died, and replacements fail: {problem}"
        return self._crash_loop or "its instances are restarting"

    @property
    def status_reason(self) -> str:
        """What an operator should know, even if it is ready."""
        return self.unready_reason or self._crash_loop or (self.shortage and f"it waits for {self.shortage}")

    @property
    def _standing(self) -> list[Instance]:
        return [instance for instance in self.instances if instance.has_been_ready or not instance.is_proposed]

    @property
    def _crash_loop(self) -> str:
        if not self.is_crash_looping:
            return ""
        return f"crash loop: {self.restarts} restarts, and the last worker {self.last_death}"


class Unavailable(Struct):
    """Why a model is not served."""

    reason: str
    versions: list[int]


class Region(Struct):
    key: str
    offset: int
    byte_size: int
    cuda_handle: bytes = b""
    device_id: int = 0


class State(Struct, dict=True):
    """Whoever edits a revision adds its model to `touched`, so that nobody has to look at the others."""

    epoch: int = 0
    last_id: int = 0
    revisions: dict[int, Revision] = field(default_factory=dict)  # edited only by `add` and `remove`
    dismissed: list[str] = field(default_factory=list)  # workers that belong to no revision any more
    totals: dict[str, int] = field(default_factory=dict)  # by model: instances in all, whatever its files say
    owners: dict[str, str] = field(default_factory=dict)  # by model: its scheduler's address
    unavailable: dict[str, Unavailable] = field(default_factory=dict, name="absences")
    failures: dict[str, str] = field(default_factory=dict)  # by model: why its last load failed, if it did
    requested: set[str] = field(default_factory=set)  # loaded in their own right, not only as an ensemble's step
    overridden: set[str] = field(default_factory=set)  # loaded with a config from the load call
    started: bool = False
    missing: set[str] = field(default_factory=set)
    regions: dict[str, Region] = field(default_factory=dict)
    log_settings: dict[str, bool | int | str] = field(default_factory=dict)
    trace_settings: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.touched: set[str] = set()
        self.waiting: dict[str, str] = {}  # by model: the kind of node that its load waits for
        self.folder_users: Counter[str] = Counter()
        self._removed: list[Revision] = []
        self._by_model: dict[str, list[Revision]] = {}
        for revision in self.revisions.values():
            self.add(revision)

    def new_id(self) -> int:
        self.last_id += 1
        return self.last_id

    def add(self, revision: Revision) -> None:
        self.revisions[revision.id] = revision
        self._by_model[revision.model] = [*self.of(revision.model), revision]
        self.folder_users[revision.folder] += 1
        self.touched.add(revision.model)

    def remove(self, revision: Revision) -> None:
        del self.revisions[revision.id]
        if others := [each for each in self._by_model.pop(revision.model) if each is not revision]:
            self._by_model[revision.model] = others
        self.folder_users[revision.folder] -= 1
        if not self.folder_users[revision.folder]:
            del self.folder_users[revision.folder]
        self.touched.add(revision.model)
        self._removed.append(revision)

    def take_changes(self) -> tuple[set[str], list[Revision]]:
        """The models that were touched and the revisions that were removed, since the last call."""
        changes = self.touched, self._removed
        self.touched, self._removed = set(), []
        return changes

    def models(self) -> KeysView[str]:
        return self._by_model.keys()

    def of(self, model: str) -> list[Revision]:
        """Oldest first. The list does not change once it has been handed out."""
        return self._by_model.get(model, [])

    def serving(self, model: str) -> dict[int, Revision]:
        """By version, ascending."""
        found = (each for each in self.of(model) if each.phase == SERVING)
        return {revision.version: revision for revision in sorted(found, key=lambda each: each.version)}

    def candidates(self, model: str) -> list[Revision]:
        return [each for each in self.of(model) if each.phase == CANDIDATE]

    def live(self, model: str) -> list[Revision]:
        """Those that take new requests."""
        return [each for each in self.of(model) if each.phase in (SERVING, CANDIDATE)]

    def instances(self) -> list[tuple[Revision, Instance]]:
        """Of every model, so not for each event."""
        return [(revision, instance) for revision in self.revisions.values() for instance in revision.all_instances]
