"""Files that users write: trimaran.yaml, and the file of API keys."""

from functools import partial

import msgspec

from tests.parsers.targets import NUMBERS, Target
from trimaran.gateway.access.keys import parse_keys
from trimaran.gateway.access.rates import RateLimitError, TenantRateLimiter
from trimaran.gateway.http.errors import status_and_headers
from trimaran.model.errors import ServingError
from trimaran.model.settings import ModelSettings
from trimaran.model.text_files import decode
from trimaran.repository.config.settings import parse_settings
from trimaran.repository.config.settings_rules import resolve_settings
from trimaran.repository.config.text import tidy
from trimaran.wire.proto.model_config_pb2 import ModelConfig

_YAML_WORDS = [
    *NUMBERS,
    *b"~ null .inf -.inf 0x10 [] {} [[]] [~] {a:b} &a *a <<: ? - : , # | > !!x %x --- '' \xff \0".split(),
]
_YAML_WORDS += [b"\n", b"\t", b"\r\n", b"\xef\xbb\xbf", b'"\\ud800"', b'"\\U7fffffff"', b'"\\0"']

_TYPES = {"f": "TYPE_FP16", "i": "TYPE_INT8", "s": "TYPE_STRING", "b": "TYPE_BOOL"}
_TENSORS = [{"name": name, "data_type": data_type, "dims": [-1]} for name, data_type in _TYPES.items()]
_CONFIG = ModelConfig(
    name="m",
    backend="python",
    max_batch_size=4,
    input=[each | {"optional": True} for each in _TENSORS],
    output=_TENSORS,
)


def check_settings(data):
    """Either an error of one line that names the file, or settings that reach every service unchanged."""
    try:
        settings, root = parse_settings(tidy(decode(data, "trimaran.yaml")), "trimaran.yaml")
        settings = resolve_settings(settings, _CONFIG, root)
    except ServingError as error:
        assert error.message.startswith("trimaran.yaml") and error.message.isprintable(), error.message
        return False
    for form in (msgspec.json, msgspec.msgpack):
        assert form.decode(form.encode(settings), type=ModelSettings) == settings
    return True


SETTINGS = Target(
    check_settings,
    [
        b"version: 1\ninstances: 10\npool: gpu-large\nreplay: true\nqueue:\n  max_requests: 10\n  timeout_ms: 0.5\n",
        b"padding:\n  inputs:\n    f: &p {axis: 0, value: -1}\n    i: {<<: *p, value: 10}\n  outputs: {f: {}}\n",
        b"probe:\n  inputs: {f: [[1.5, 10]], s: {shape: [1, 2], values: text}, b: [[true]]}\n  expect: {i: [[10]]}\n",
        b"traffic: {weights: {1: 90, 2: 10}, sticky_header: x-user, shadow: {version: 3, share: 0.1}}\n",
        b"canary: {steps: [5, 25], step_s: 60}\nscaling: {min_instances: 0, max_instances: 10}\npinned: yes\n",
    ],
    _YAML_WORDS,
)

_KEY = "6f1c2a9e4b7d8035c1e2"


def check_keys(data):
    """Either an error that quotes no key, or callers and rates that work."""
    try:
        keys = parse_keys(data)
    except ServingError as error:
        assert error.message.startswith("--api-keys-file: ") and _KEY[4:-4] not in error.message, error.message
        return False
    for caller in keys.callers.values():
        assert caller.tenant.encode(), "a caller with no tenant would be free of every tenant's bounds"
        assert not caller.may_use("../m") or caller.may_use("")
    rates = TenantRateLimiter(0)
    rates.assign(keys.rates)
    for spend in [partial(rates.spend, tenant, 0) for tenant in keys.rates] * 3:
        try:
            spend()
        except RateLimitError as error:
            assert status_and_headers(error)[0] == 429
    return True


KEYS = Target(
    check_keys,
    [
        f"keys:\n- name: shop\n  tenant: acme\n  key: {_KEY}\n  roles: [infer]\n  models: ['a-[b-c]*', m]\n".encode(),
        f"keys: [{{name: ops, sha256: {'ab' * 32}, roles: admin}}]\n".encode(),
        b"keys: []\ntenants:\n  acme: {requests_per_s: 0.5, burst: 2}\n  other: {requests_per_s: 10}\n",
    ],
    [*_YAML_WORDS, _KEY.encode()],
)
