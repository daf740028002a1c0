"""Health, metadata and the configs that each server completes."""

from tests.differential.harness.answers import Success
from tests.differential.harness.grpc_calls import GRPC
from tests.differential.harness.http_calls import HTTP
from tests.differential.harness.steps import table
from tests.differential.setups import COUNTING, SCHEDULING, SERVING


def without_identity(metadata):
    return metadata | {"name": bool(metadata["name"]), "version": bool(metadata["version"])}


def ensemble_config(api, model):
    """JSON shows fields that are unset, among them one that is newer than Triton 2.51. All the rest must be equal."""

    def without_newer_field(config):
        config["ensemble_scheduling"].pop("max_inflight_requests", None)
        return config

    call = api.config(model)
    if api is GRPC:
        return call
    newer_field = Success(body={"ensemble_scheduling": {"max_inflight_requests": 0}})
    return [call.viewed(without_newer_field), call.differs("Triton 2.51 lacks this field", newer_field)]


@table(SERVING, HTTP, GRPC)
def descriptions(api):
    return {
        "live": api.live(),
        "ready": api.ready(),
        "the server's extensions": api.server_metadata().viewed(without_identity),
        "a model is ready": api.model_ready("add_sub"),
        "a version is ready": api.model_ready("add_sub", "3"),
        "metadata of a version": api.metadata("add_sub", "3"),
        "config of a version": api.config("add_sub", "3"),
        **{f"metadata of {model}": api.metadata(model) for model in ("types", "reshaped", "repeat", "batched")},
        **{f"config of {model}": api.config(model) for model in ("types", "rows", "reshaped", "report", "repeat")},
        **{f"config of {model}": ensemble_config(api, model) for model in ("diamond", "shifted", "streamed")},
        "the index": api.index(*SERVING.models),
    }


@table(SCHEDULING, HTTP, GRPC)
def scheduler_configs(api):
    models = ("patient", "policed", "unordered", "direct", "oldest", "told_its_name", "stateful")
    return {model: api.config(model) for model in models} | {"session": ensemble_config(api, "session")}


@table(COUNTING, HTTP, GRPC)
def cache_and_tag_configs(api):
    return {model: api.config(model) for model in ("rows", "cached")}


@table(SERVING, HTTP, GRPC, edges=True)
def missing_descriptions(api):
    unknown = "Request for unknown model: 'absent' is not found"
    return {
        "an unknown model is not ready": api.model_unready("absent"),
        "an unknown version is not ready": api.model_unready("add_sub", "2"),
        "a version outside the policy is not ready": api.model_unready("add_sub", "1"),
        "metadata of an unknown model": api.metadata("absent").refused(unknown),
        "metadata of an unknown version": api.metadata("add_sub", "2").refused("'add_sub' version 2 is not found"),
        "metadata of version 0": api.metadata("add_sub", "0").refused("'add_sub' version 0 is not found"),
        "config of an unknown model": api.config("absent").refused(unknown),
        "config of an unknown version": api.config("add_sub", "2").refused("'add_sub' version 2 is not found"),
        "names keep their case": api.metadata("Vector").refused("Request for unknown model: 'Vector'"),
    }


@table(SERVING, GRPC, edges=True)
def versions_that_are_no_number(api):
    return {
        call.__name__: call("add_sub", "one").refused("failed to get model version from specified version string 'one'")
        for call in (api.model_ready, api.metadata, api.config, api.statistics)
    }
