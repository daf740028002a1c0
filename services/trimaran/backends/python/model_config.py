"""A model's view of its config: helpers that read it, and the object that `auto_complete_config` fills in."""

import json
from typing import Any

from trimaran.backends.interface import Config

_REQUIRED_PROPERTIES = ("name", "data_type", "dims")


def get_input_config_by_name(model_config: Config, name: str) -> dict[str, Any] | None:
    return next((tensor for tensor in model_config.get("input", ()) if tensor["name"] == name), None)


def get_output_config_by_name(model_config: Config, name: str) -> dict[str, Any] | None:
    return next((tensor for tensor in model_config.get("output", ()) if tensor["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled", False))


class ModelConfig:
    """Each method adds to the config, and raises ValueError if that would contradict `config.pbtxt`."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Config = json.loads(model_config)  # models in the wild reach for this very name

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> Config:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        configured = self._model_config["max_batch_size"]
        if configured > max_batch_size:
            raise ValueError(
                f"configuration specified max_batch_size {configured}, but in {self._function} specified "
                f"max_batch_size {max_batch_size}"
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                raise ValueError(
                    f"Configuration specified scheduling_choice as '{scheduler}', but {self._function} tries to set "
                    "scheduling_choice as 'dynamic_batching'"
                )
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: dict[str, Any]) -> None:
        """Takes `name`, `data_type`, `dims` and, if wanted, `optional`."""
        self._add("input", input, (*_REQUIRED_PROPERTIES, "optional"))

    def add_output(self, output: dict[str, Any]) -> None:
        """Takes `name`, `data_type` and `dims`."""
        self._add("output", output, _REQUIRED_PROPERTIES)

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, bool]) -> None:
        if transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(
                f"model transaction property in {self._function} contains property other than 'decoupled'."
            )
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, wanted in transaction_policy_dict.items():
            if policy.setdefault(key, wanted) != wanted:
                raise ValueError(
                    f"trying to change {key} property in auto-complete-config for model '{self._name}', "
                    f"which is already set to '{policy[key]}'."
                )

    @property
    def _name(self) -> str:
        return str(self._model_config["name"])

    @property
    def _function(self) -> str:
        return f"auto-complete-config function for model '{self._name}'"

    def _add(self, role: str, tensor: dict[str, Any], allowed: tuple[str, ...]) -> None:
        label = f"{role} '{tensor['name']}'" if "name" in tensor else role
        if tensor.keys() - set(allowed):
            listed = ", ".join(map(repr, allowed[:-1])) + f" and {allowed[-1]!r}"
            raise ValueError(f"{label} in {self._function} contains property other than {listed}.")
        for key in _REQUIRED_PROPERTIES:
            if key not in tensor:
                raise ValueError(f"{label} in {self._function} is missing '{key}' property.")

        tensors = self._model_config[role]
        configured = next((entry for entry in tensors if entry["name"] == tensor["name"]), None)
        if configured is None:
            tensors.append(dict(tensor))
        else:
            self._check_agreement(label, configured, tensor)
            configured.update(tensor)

    def _check_agreement(self, label: str, configured: dict[str, Any], tensor: dict[str, Any]) -> None:
        if configured["data_type"] not in ("TYPE_INVALID", tensor["data_type"]):
            raise ValueError(
                f"unable to load model '{self._name}', configuration expects datatype {configured['data_type']} for "
                f"{label}, model provides {tensor['data_type']}"
            )
        if configured["dims"] and list(configured["dims"]) != list(tensor["dims"]):
            key = "dims"
        elif "optional" in configured and configured["optional"] != tensor.get("optional", configured["optional"]):
            key = "optional"
        else:
            return
        raise ValueError(
            f"model '{self._name}', tensor '{tensor['name']}': the model expects {key} {tensor[key]} but the model "
            f"configuration specifies {key} {configured[key]}"
        )
