"""Models that answer when a test tells them to, real ensembles over them, and a client. Nothing here sleeps."""

import json
from itertools import count

import numpy as np
from google.protobuf import text_format

from trimaran.model.errors import Code, Failure, unavailable
from trimaran.model.options import MetricsOptions
from trimaran.model.request import Request, Response, failed
from trimaran.model.tensor import from_array, to_array
from trimaran.model.versions import VersionTable
from trimaran.scheduler.ensemble import ensemble
from trimaran.scheduler.job import Job
from trimaran.scheduler.metrics.statistics import Statistics
from trimaran.scheduler.revision import ServedRevision
from trimaran.wire.proto.control_pb2 import Revision

DECOUPLED = "model_transaction_policy { decoupled: true }"
_ids = count(1)


def tensors(**values):
    return [from_array(name, np.array(value, np.int32, ndmin=1)) for name, value in values.items()]


def values(tensor_list):
    """A tensor of shape [1] is shown as a number."""
    arrays = {tensor.name: to_array(tensor) for tensor in tensor_list}
    return {name: array.item() if array.shape == (1,) else array.tolist() for name, array in arrays.items()}


def step(model, inputs, outputs):
    """`inputs` and `outputs` are like "x=a y=b": the model's name for each tensor, then the ensemble's."""
    maps = [
        f'{field} {{ key: "{key}" value: "{value}" }}'
        for field, pairs in (("input_map", inputs), ("output_map", outputs))
        for key, value in (pair.split("=") for pair in pairs.split())
    ]
    return f'step {{ model_name: "{model}" model_version: -1 {" ".join(maps)} }}'


def revision(name, inputs, outputs, config="", *, digest="first", version=1, queue=None):
    """`inputs` and `outputs` are names, of INT32 vectors. One that ends in `?` is optional."""
    declared = [
        f'{role} {{ name: "{tensor.rstrip("?")}" data_type: TYPE_INT32 dims: -1 {"optional: true" * ("?" in tensor)} }}'
        for role, names in (("input", inputs), ("output", outputs))
        for tensor in names.split()
    ]
    made = Revision(id=next(_ids), model=name, version=version, digest=digest, phase=Revision.PHASE_SERVING)
    made.settings_json = json.dumps({"queue": queue or {}})
    text_format.Parse(f'name: "{name}" {" ".join(declared)} {config}', made.config)
    return made


class Model(ServedRevision):
    """As in a pool, a cancelled job ends at once if it is queued, and otherwise when the model is done with it."""

    def __init__(self, made):
        super().__init__(made, Statistics(made.config, MetricsOptions()))
        self.jobs = []  # open, in order of arrival
        self.requests = []  # all that it has accepted
        self.credits = []
        self.room = 1000
        self.at_once = None  # a function from inputs to outputs, to answer with during submission

    def _start(self, job):
        if len(self.jobs) >= self.room:
            raise unavailable("Exceeds maximum queue size")
        self.jobs.append(job)
        self.requests.append(job.request)
        if self.at_once:
            self.answer(job, **self.at_once(**values(job.request.inputs)))

    def cancel(self, job):
        if not job.started_ns:
            self.jobs.remove(job)
            self.fail(job, job.cancelled)

    def credit(self, job, size_bytes):
        self.credits.append(size_bytes)

    async def is_ready(self):
        return self.room > 0

    @property
    def given(self):
        return [values(job.request.inputs) for job in self.jobs]

    def begin(self, job=None):
        job = job or self.jobs[0]
        job.started_ns, job.worker_id = job.arrived_ns, "worker"
        return job

    def send(self, job=None, /, **outputs):
        response = Response(0, tensors(**outputs), final=False)
        self.stream(self.begin(job), response)
        return response

    def answer(self, job=None, /, **outputs):
        """With no outputs, it ends a stream."""
        self.end(Response(0, tensors(**outputs) or None), job)

    def raises(self, message, job=None):
        self.end(failed(0, Failure(Code.INTERNAL, message)), job)

    def end(self, response, job=None):
        job = self.begin(job)
        self.jobs.remove(job)
        self.finish(job, response, ensemble.monotonic_ns())


class Repository:
    """Follows loads and reloads as the router does."""

    def __init__(self, cache=None):
        self.cache = cache
        self.served = {}

    def model(self, name, inputs="x", outputs="y", config="", **options):
        return self._serve(Model(revision(name, inputs, outputs, config, **options)))

    def ensemble(self, name, inputs, outputs, *steps, config="", **options):
        made = revision(name, inputs, outputs, f"{config} ensemble_scheduling {{ {' '.join(steps)} }}", **options)
        members = [self.find(each.model_name, -1) for each in made.config.ensemble_scheduling.step]
        made.config.model_transaction_policy.decoupled = any(member.signature.decoupled for member in members)
        return self._serve(ensemble.Ensemble(made, Statistics(made.config, MetricsOptions()), self.find, {}))

    def unload(self, name, version=1):
        self.served.pop((name, version)).close()
        self._changed()

    def find(self, model, version):
        return VersionTable((*key, served) for key, served in self.served.items()).find(model, version)

    def _serve(self, served):
        key = (served.revision.model, served.revision.version)
        if key in self.served:
            self.served[key].close()
        self.served[key] = served
        self._changed()
        return served

    def _changed(self):
        for served in self.served.values():
            served.update(served.revision)
        if self.cache:
            self.cache.follow(self.served.values())


class Call:
    """One request, submitted at once. Keywords that are no fields of a Request are its inputs."""

    def __init__(self, served, outputs=(), parent=None, **keywords):
        fields = {name: keywords.pop(name) for name in Request.__struct_fields__ if name in keywords}
        request = Request(fields.pop("inputs", None) or tensors(**keywords), list(outputs), **fields)
        served.signature.check(request)
        self.responses = []
        self.job = Job([request], self, [0], ensemble.monotonic_ns())
        if parent:
            parent.adopt(self.job)
        served.submit(self.job)

    def deliver(self, job, response):
        assert job is self.job
        assert not self.has_ended, "a response came after the final one"
        self.responses.append(response)

    @property
    def has_ended(self):
        return bool(self.responses) and self.responses[-1].final

    @property
    def failure(self):
        assert self.has_ended
        return self.responses[-1].failure

    @property
    def streamed(self):
        return [values(response.outputs) for response in self.responses if response.outputs is not None]

    @property
    def result(self):
        assert self.failure is None
        (outputs,) = self.streamed
        return outputs
