"""A real gateway with no sockets. In place of a scheduler, each request gets its own inputs back."""

import asyncio
from functools import cache, wraps
from itertools import count
from math import prod

from msgspec import msgpack

from trimaran.gateway.core import Gateway
from trimaran.gateway.scheduler_link import as_serving_error
from trimaran.model.datatypes import ELEMENT_BYTES, to_config_name
from trimaran.model.options import HttpOptions, ServerOptions
from trimaran.model.request import Request, Response
from trimaran.model.tensor import to_array
from trimaran.wire.proto.control_pb2 import Catalog, Revision

_DIMS = {"INT32": [-1], "FP32": [-1, 2], "BYTES": [-1], "BOOL": [1], "UINT64": [-1], "FP16": [-1]}
_runner = asyncio.Runner()
_numbers = count(1)
submitted = []


def on_the_loop(check):
    @wraps(check)
    def run(data):
        return _runner.get_loop().run_until_complete(check(data))

    return run


@cache
def gateway():
    """Its model `m` has an optional input and an output for each of several types, named after the type."""
    made = Gateway(ServerOptions(run_dir="/nonexistent", http=HttpOptions(max_body_bytes=10_000)), logs=None)
    outputs = [{"name": name, "data_type": to_config_name(name), "dims": dims} for name, dims in _DIMS.items()]
    config = {"name": "m", "input": [each | {"optional": True} for each in outputs], "output": outputs}
    revision = Revision(id=1, model="m", version=1, phase=Revision.PHASE_SERVING, config=config)
    made.models.apply(Catalog(number=1, revisions=[revision]))
    made.scheduler.submit = _echo
    return made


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
