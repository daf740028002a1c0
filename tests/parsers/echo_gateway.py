"""A real gateway with no sockets. In place of a scheduler, each request gets its own inputs back."""

import asyncio
from functools import cache, wraps
from itertools import count
from math import prod
from unittest.mock import patch

from msgspec import msgpack

from trimaran.gateway.core import Gateway
from trimaran.model.datatypes import ELEMENT_BYTES, to_config_name
from trimaran.model.errors import as_serving_error
from trimaran.model.options import HttpOptions, ServerOptions
from trimaran.model.request import Request, Response
from trimaran.model.tensor import to_array
from trimaran.wire.proto.control_pb2 import Catalog, Revision
from trimaran.wire.shared_memory import arena

_DIMS = {"INT32": [-1], "FP32": [-1, 2], "BYTES": [-1], "BOOL": [1], "UINT64": [-1], "FP16": [-1]}
_TEXTS = ["text_input", "text_output", "sampling_parameters"]
_SWITCHES = ["is_chat", "stream", "exclude_input_in_output", "return_finish_reason"]
_SWITCHES += ["return_num_input_tokens", "return_num_output_tokens"]
_runner = asyncio.Runner()
_numbers = count(1)
submitted = []


def on_the_loop(check):
    @wraps(check)
    def run(data):
        with patch.object(arena, "BULK_BYTES", 8):  # so that small inputs go the way of large ones too
            return _runner.get_loop().run_until_complete(check(data))

    return run


@cache
def gateway():
    """Each tensor of `m` is optional, and named after its type. `lm` takes what a language model does."""
    apis = {"allow_openai": True, "allow_tfserving": True, "allow_torchserve": True}
    made = Gateway(ServerOptions(run_dir="/nonexistent", http=HttpOptions(max_body_bytes=10_000), **apis), logs=None)
    typed = [{"name": name, "data_type": to_config_name(name), "dims": dims} for name, dims in _DIMS.items()]
    texts = [{"name": name, "data_type": "TYPE_STRING", "dims": [1]} for name in _TEXTS]
    switches = [{"name": name, "data_type": "TYPE_BOOL", "dims": [1]} for name in _SWITCHES]
    catalog = Catalog(number=1)
    for number, (name, tensors) in enumerate({"m": typed, "lm": texts + switches}.items(), 1):
        config = {"name": name, "input": [each | {"optional": True} for each in tensors], "output": tensors}
        catalog.revisions.add(id=number, model=name, version=1, phase=Revision.PHASE_SERVING, config=config)
    made.models.apply(catalog)
    made.scheduler.submit = _echo
    return made


def forget_layouts():
    for model in gateway().models.all:
        model.signature._layouts.clear()
        model.reply_heads.clear()


async def settle():
    """Returns the requests that have been submitted since the last time, once they are answered."""
    for _ in range(2):
        await asyncio.sleep(0)
    gateway().metrics.open.clear()
    requests = [msgpack.decode(msgpack.encode(each), type=Request) for each in submitted]  # as a link carries them
    submitted.clear()
    for tensor in (tensor for request in requests for tensor in request.inputs):
        assert tensor.datatype == "BYTES" or len(tensor.data) == prod(tensor.shape) * ELEMENT_BYTES[tensor.datatype]
        assert to_array(tensor).shape == tensor.shape
    return requests


def _echo(request, call):
    submitted.append(request)
    number = next(_numbers)
    asyncio.get_running_loop().call_soon(_answer, call, Response(number, list(request.inputs)))
    return number


def _answer(call, response):
    """As the link does, it gives a call that cannot use its answer the reason why."""
    try:
        call.respond(response)
    except Exception as error:
        call.respond(Response(response.call, None, True, as_serving_error(error).failure))
