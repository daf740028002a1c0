"""A model that tries the API out and reports what happened. It runs in real Triton and in the harness."""

import json

import numpy as np

import c_python_backend_utils
import triton_python_backend_utils as pb

NUMBERS = np.arange(4, dtype=np.int32)
# Triton's own plumbing, and the modules that its helpers import.
NOT_API = {"SharedMemory", "shared_memory", "async_event_future_done_callback", "json", "np", "struct"}


def tensor(array=NUMBERS):
    return pb.Tensor("X", array)


def request(**changes):
    usual = {"model_name": "repeat", "inputs": [tensor()], "requested_output_names": ["Y"]}
    return pb.InferenceRequest(**usual | changes)


def metric(kind, **options):
    return pb.MetricFamily(kind.lower(), "", getattr(pb.MetricFamily, kind)).Metric(**options)


def lengths(responses):
    return [[len(response.output_tensors()) for response in responses] for _ in range(2)]


TRIALS = {
    "a tensor of a list": lambda: tensor([1]),
    "a tensor of a numpy scalar": lambda: tensor(np.float32(1)),
    "a tensor of None": lambda: tensor(None),
    "a tensor of complex numbers": lambda: tensor(np.zeros(1, complex)),
    "a tensor with no name": lambda: pb.Tensor("", NUMBERS),
    "a tensor named by a number": lambda: pb.Tensor(1, NUMBERS),
    "a tensor's shape": lambda: [tensor(NUMBERS.reshape(2, 2)).shape(), tensor(np.array(1)).shape()],
    "which arrays are shared": lambda: [np.shares_memory(tensor(a).as_numpy(), a) for a in (NUMBERS, NUMBERS[::2])],
    "strings to DLPack": lambda: tensor(np.array([b"a"], object)).to_dlpack(),
    "a response of text": lambda: pb.InferenceResponse(["a"]),
    "a response of an array": lambda: pb.InferenceResponse([NUMBERS]),
    "a response with None among its tensors": lambda: pb.InferenceResponse([None]),
    "a response of None": lambda: pb.InferenceResponse(None),
    "a response of a bare tensor": lambda: pb.InferenceResponse(tensor()),
    "a response of a generator": lambda: pb.InferenceResponse(tensor() for _ in "a"),
    "a response of a tuple": lambda: len(pb.InferenceResponse((tensor(),)).output_tensors()),
    "a response of an object array": lambda: len(pb.InferenceResponse(np.array([tensor()], object)).output_tensors()),
    "a response with text for an error": lambda: pb.InferenceResponse([], "text"),
    "a response with no error": lambda: [pb.InferenceResponse([], None).has_error(), pb.InferenceResponse().error()],
    "an absent output": lambda: pb.get_output_tensor_by_name(pb.InferenceResponse([tensor()]), "Z"),
    "an error of an exception": lambda: pb.TritonError(ValueError("a")),
    "an error with a number for a code": lambda: pb.TritonError("a", 3),
    "an error's usual code": lambda: [pb.TritonError("a").message(), pb.TritonError("a").code().name],
    "the codes' numbers": lambda: {n: int(getattr(pb.TritonError, n)) for n in dir(pb.TritonError) if n.isupper()},
    "the constants": lambda: {n: int(getattr(pb, n)) for n in dir(pb) if n.startswith("TRITONSERVER_")},
    "a request of text": lambda: request(inputs=["a"]),
    "a request with None among its tensors": lambda: request(inputs=[None]),
    "a request with no model": lambda: pb.InferenceRequest(inputs=[], requested_output_names=[]),
    "a request for an output by number": lambda: request(requested_output_names=[1]),
    "a request for a bare output name": lambda: request(requested_output_names="Y"),
    "a request with text for a version": lambda: request(model_version="1"),
    "a request with a fractional timeout": lambda: request(timeout=1.5),
    "a request with a negative timeout": lambda: request(timeout=-1),
    "a request with None for a correlation id": lambda: request(correlation_id=None),
    "a request with a fractional correlation id": lambda: request(correlation_id=1.5),
    "a request with text for parameters": lambda: request(parameters="{}"),
    "a request with a list among its parameters": lambda: request(parameters={"a": []}),
    "a request with a numbered parameter": lambda: request(parameters={1: 1}),
    "a request's parameters": lambda: json.loads(request(parameters={"a": 1, "b": True, "c": "é"}).parameters()),
    "a request's defaults": lambda: [
        getattr(request(), name)() for name in ("request_id", "correlation_id", "flags", "timeout", "parameters")
    ],
    "a request's output names": lambda: repr(request(requested_output_names=["Y", "Y"]).requested_output_names()),
    "a stream, read twice": lambda: lengths(request().exec(decoupled=True)),
    "an unknown model": lambda: "Model 'no' is not ready" in request(model_name="no").exec().error().message(),
    "a decoupled model called as an ordinary one": lambda: "using the decoupled" in request().exec().error().message(),
    "async_exec with no loop": lambda: request().async_exec(),
    "readiness": lambda: [pb.is_model_ready("repeat"), pb.is_model_ready("repeat", "1"), pb.is_model_ready("no")],
    "readiness of version 0": lambda: pb.is_model_ready("no", "0"),
    "readiness of a numbered version": lambda: pb.is_model_ready("repeat", 1),
    "logging a number": lambda: pb.Logger.log_info(1),
    "logging at a numbered level": lambda: pb.Logger.log("a", 1),
    "lowering a counter": lambda: metric("COUNTER").increment(-1),
    "setting a counter": lambda: metric("COUNTER").set(1),
    "setting a gauge to text": lambda: metric("GAUGE").set("1"),
    "a histogram without buckets": lambda: metric("HISTOGRAM"),
    "packed strings": lambda: pb.serialize_byte_tensor(np.array([b"a", "é", 1], object)).hex(),
    "packed numbers": lambda: pb.serialize_byte_tensor(NUMBERS),
    "unpacked strings": lambda: repr(pb.deserialize_bytes_tensor(b"\1\0\0\0a\0\0\0\0")),
    "types by name": lambda: {n: [np.dtype(t).str, pb.triton_string_to_numpy(n) is t] for n, t in numpy_types()},
    "types by number": lambda: [np.dtype(pb.triton_to_numpy_type(number)).str for number in range(1, 14)],
    "numbers by type": lambda: [pb.numpy_to_triton_type(t) for t in (np.bool_, np.float32, np.bytes_, complex, None)],
    "an unknown type name": lambda: pb.triton_string_to_numpy("FP32"),
}


def numpy_types():
    return pb.TRITON_STRING_TO_NUMPY.items()


def outcome(trial):
    try:
        return {"gives": trial()}
    except Exception as error:
        return {"raises": type(error).__name__}


def public_names():
    for module in (pb, c_python_backend_utils):
        for name in set(dir(module)) - NOT_API:
            if not name.startswith("_"):
                yield f"{module.__name__}.{name}"
                value = getattr(module, name)
                members = dir(value) if isinstance(value, type) and not hasattr(value, "__members__") else ()
                yield from (f"{name}.{member}" for member in members if not member.startswith("_"))


class TritonPythonModel:
    def execute(self, requests):
        report = {"names": list(public_names()), "trials": {name: outcome(trial) for name, trial in TRIALS.items()}}
        return [pb.InferenceResponse([pb.Tensor("REPORT", np.array([json.dumps(report, default=repr)], object))])]
