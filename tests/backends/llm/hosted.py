"""The backend in this process."""

import json
from contextlib import contextmanager

import numpy as np

from tests.support.server import TIMEOUT_S
from trimaran.backends.interface import Instance, Model
from trimaran.backends.llm.backend import LlmBackend
from trimaran.backends.local_host import LocalHost
from trimaran.model.request import Request
from trimaran.model.tensor import from_array, to_array


class Hosted:
    def __init__(self, backend):
        self.backend, self.host = backend, backend.host

    def start(self, text, *switches, cancel_after=None, **sampling):
        """Returns the queue of its responses. It is greedy unless told otherwise."""
        strings = {"text_input": text, "sampling_parameters": json.dumps({"temperature": 0} | sampling)}
        inputs = [from_array(name, np.array([value], object)) for name, value in strings.items()]
        switches = ("exclude_input_in_output", "return_finish_reason", "return_num_output_tokens", *switches)
        request = Request(inputs + [from_array(name, np.array([True])) for name in switches], [])
        inbox = self.host.accept(request, cancel_after)
        for response in self.backend.execute([request]):
            self.host.send(response)
        return inbox

    def text(self, *arguments, **options):
        return text_of(self.start(*arguments, **options))

    def metric(self, name):
        return sum(value for (family, _), value in self.host.metrics.items() if family == f"vllm:{name}")


def pieces(inbox):
    """Each response's outputs by name. Raises the failure, if there is one."""
    while True:
        response = inbox.get(timeout=TIMEOUT_S)
        if response.failure:
            raise response.failure.error()
        yield {tensor.name: to_array(tensor).item() for tensor in response.outputs}
        if response.final:
            return


def cache_bytes(engine):
    """The memory that a TransformersEngine's caches hold."""
    caches = [cache for _, cache in engine._reading.values()] + ([engine._cache] if engine._rows else [])
    tensors = [tensor for cache in caches for layer in cache.layers for tensor in (layer.keys, layer.values)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def text_of(inbox):
    return b"".join(piece["text_output"] for piece in pieces(inbox)).decode()


@contextmanager
def hosted(folder, host=None, kind="CPU", device_id=0, **config):
    backend = LlmBackend(Model(folder.name, 1, folder), host or LocalHost({}, ()))
    backend.load(backend.complete_config({"backend": "llm"} | config), Instance("m_0_0", kind, device_id, 1))
    try:
        yield Hosted(backend)
    finally:
        backend.close()
