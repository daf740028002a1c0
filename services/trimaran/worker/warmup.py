"""Runs a config's `model_warmup` samples on one instance, before it takes traffic."""

import logging
from collections.abc import Iterator
from itertools import count
from math import prod
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from trimaran.backends.interface import Backend, Config
from trimaran.model.datatypes import ELEMENT_BYTES, from_config_name, numpy_dtype
from trimaran.model.errors import ServingError, invalid
from trimaran.model.request import Request, Response
from trimaran.model.signature import Signature, check_byte_size
from trimaran.model.tensor import Tensor, pack_strings, unpack_strings
from trimaran.worker.host import LinkedHost

logger = logging.getLogger(__name__)


def warm_up(backend: Backend, host: LinkedHost, config: Config) -> None:
    """Raises ServingError if a sample fails."""
    signature = Signature(config)
    calls = count(-1, -1)
    for sample in config.get("model_warmup", ()):
        logger.debug("running warm-up sample '%s'", sample["name"])
        try:
            for _ in range(max(1, sample["count"])):
                _run(backend, host, list(_requests(sample, signature, backend.model.folder, calls)))
        except ServingError as error:
            raise invalid(f"failed to run warmup sample '{sample['name']}': {error.message}") from None


def _run(backend: Backend, host: LinkedHost, requests: list[Request]) -> None:
    responses: SimpleQueue[Response] = SimpleQueue()
    host.on_local_response = responses.put
    for response in backend.execute(requests):
        responses.put(response)
    unfinished = {request.call for request in requests}
    while unfinished:
        response = responses.get()
        if response.failure:
            raise response.failure.error()
        if response.final:
            unfinished.discard(response.call)


def _requests(sample: dict[str, Any], signature: Signature, folder: Path, calls: Iterator[int]) -> Iterator[Request]:
    """One request for each row of the sample's batch."""
    batch_dim = (1,) if signature.max_batch_size else ()
    for _ in range(sample["batch_size"] if batch_dim else min(1, sample["batch_size"])):
        inputs = []
        for name, source in sample["inputs"].items():
            datatype = from_config_name(source["data_type"])
            tensor = Tensor(name, datatype, (*batch_dim, *source["dims"]), _data(source, datatype, folder))
            check_byte_size(tensor, signature.model)
            inputs.append(tensor)
        signature.reshape_inputs(inputs)
        yield Request(inputs, [], next(calls))


def _data(source: dict[str, Any], datatype: str, folder: Path) -> bytes:
    """A data file may hold more than the sample needs."""
    elements = prod(source["dims"])
    if file_name := source.get("input_data_file"):
        data: bytes = (folder / "warmup" / file_name).read_bytes()
        if datatype == "BYTES":
            return pack_strings(unpack_strings(data)[:elements])
        return data[: elements * ELEMENT_BYTES[datatype]]
    if datatype == "BYTES":
        return pack_strings([b""] * elements)
    if source.get("random_data"):
        # Values from 0 to 2 are valid in every type; random bits would make NaNs and wild indices.
        values = np.random.default_rng().uniform(0, 2, elements)
        return (values >= 1 if datatype == "BOOL" else values).astype(numpy_dtype(datatype)).tobytes()
    return bytes(elements * ELEMENT_BYTES[datatype])
