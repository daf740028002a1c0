"""What the server must know of a backend before any worker has imported it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ModelFile:
    """One form in which a version folder may hold a model."""

    name: str
    platform: str = ""  # the config's `platform` for this form, if it has one
    identifies: bool = True  # whether finding it chooses this backend, for a config that names none


@dataclass(frozen=True, kw_only=True)
class BackendSpec:
    """The target of an entry point in the group `trimaran.backends`, whose name is the config's `backend`.

    Control imports the module that holds it, so that module must not import the runtime.
    """

    implementation: str  # "package.module:Class", a subclass of Backend; only workers import it
    files: tuple[ModelFile, ...] = ()  # the first is the default
    install_commands: Mapping[str, str] = field(default_factory=dict)  # by the top-level module that may be missing
    runs_on_cpu: bool = True
    runs_on_gpu: bool = False
    runs_user_code: bool = True  # which may have side effects, so that requests are not replayed by default
    default_cpu_instances: int = 1
    precisions: tuple[str, ...] = ()  # the values that trimaran.yaml's `precision` may have
    precedence: int = 50  # when the files of several backends are found, the lowest wins
