"""What control tells others of its state: the catalog, and the repository index."""

import json
from collections.abc import Iterable

from msgspec.structs import asdict

from trimaran.control.state import DRAINING, INSPECTING, LOADING, SERVING, Revision, State
from trimaran.wire.proto import control_pb2

_INDEX_STATES: dict[int, str] = {INSPECTING: "LOADING", LOADING: "LOADING", SERVING: "READY", DRAINING: "UNLOADING"}
_NO_VERSION = -1


def build_catalog(state: State, loading: Iterable[str], is_stopping: bool) -> control_pb2.Catalog:
    catalog = control_pb2.Catalog(
        epoch=state.epoch,
        revisions=[
            _describe(revision, is_stopping)
            for revision in state.revisions.values()
            if revision.phase != DRAINING or revision.slots
        ],
        loading=sorted(loading),
        started=state.started,
        missing=sorted(state.missing),
        log_settings_json=json.dumps(state.log_settings),
    )
    for model, absence in state.absences.items():
        catalog.unavailable[model].numbers.extend(absence.versions)
    for name, region in state.regions.items():
        catalog.regions.add(name=name, **asdict(region))
    for model, settings in state.trace_settings.items():
        for name, values in settings.items():
            catalog.trace_settings[model].settings[name].values.extend(values)
    return catalog


def build_index(state: State, in_repositories: Iterable[str]) -> list[control_pb2.IndexResponse.Entry]:
    versions: dict[str, dict[int, tuple[str, str]]] = {model: {} for model in in_repositories}
    for model, absence in state.absences.items():
        versions[model] = dict.fromkeys(absence.versions or [_NO_VERSION], ("UNAVAILABLE", absence.reason))
    # Where a version has several revisions, the one that serves speaks for it.
    for revision in sorted(state.revisions.values(), key=lambda each: each.phase == SERVING):
        status = (_INDEX_STATES[revision.phase], "")
        if revision.phase == SERVING and (reason := revision.unready_reason or _missing_step(state, revision)):
            status = ("UNAVAILABLE", reason)
        elif revision.phase == DRAINING and not any(slot.is_proven for slot in revision.slots):
            continue  # the remains of a failed load
        versions.setdefault(revision.model, {}).pop(_NO_VERSION, None)
        versions[revision.model][revision.version] = status
    return [
        control_pb2.IndexResponse.Entry(
            name=model, version="" if version == _NO_VERSION else str(version), state=name, reason=reason
        )
        for model in sorted(versions)
        for version, (name, reason) in sorted(versions[model].items()) or [(_NO_VERSION, ("", ""))]
    ]


def _missing_step(state: State, revision: Revision) -> str:
    for step in revision.config.ensemble_scheduling.step:
        serving = state.serving(step.model_name)
        if not serving or step.model_version not in (-1, *serving):
            return f"its step '{step.model_name}' is not loaded"
    return ""


def _describe(revision: Revision, is_stopping: bool) -> control_pb2.Revision:
    instances = [
        control_pb2.Instance(
            worker_id=slot.worker_id,
            name=slot.place.name,
            group=slot.place.group,
            kind=slot.place.kind,
            device_id=slot.place.device_id,
            threads=slot.threads,
            retiring=slot.retiring,
        )
        for slot in revision.slots
        if slot.worker_id
    ]
    cannot_recover = revision.phase == SERVING and bool(revision.slots) and all(slot.problem for slot in revision.slots)
    return control_pb2.Revision(
        id=revision.id,
        model=revision.model,
        version=revision.version,
        phase=control_pb2.Revision.Phase.Name(revision.phase),
        config=revision.config,
        settings_json=revision.settings_json,
        labels={output: control_pb2.Labels(names=names) for output, names in revision.labels.items()},
        instances=instances,
        digest=revision.digest,
        unready_reason="the server is stopping" if is_stopping else revision.unready_reason,
        failing=is_stopping or cannot_recover,
        load_duration_s=revision.load_duration_s,
    )
