"""An OTLP/HTTP sink on loopback, which decodes with the official messages, and models that are worth tracing."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from tritonclient.grpc import InferenceServerClient, InferInput

from tests.support.server import HOST


@dataclass
class SeenSpan:
    name: str
    trace_id: str
    id: str
    parent_id: str
    state: str
    start_ns: int
    end_ns: int
    attributes: dict
    events: dict
    error: str
    resource: dict


def _plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Sink:
    """Set `status` and `headers` to make it refuse, and clear `is_answering` to make it hang."""

    def __init__(self, port=0, tls=None):
        self.spans, self.posts, self.status, self.headers = [], [], 200, {}
        self.is_answering = threading.Event()
        self.is_answering.set()
        sink = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body, status = self.rfile.read(int(self.headers["Content-Length"])), sink.status
                sink.posts.append((self.path, self.headers))
                sink.is_answering.wait()
                if status == 200:
                    sink.spans += list(_decode(body))
                self.send_response(status)
                for name, value in (sink.headers | {"Content-Length": "0"}).items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = HTTPServer((HOST, port), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self._server.server_port}/v1/traces"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_answering.set()
        self._server.shutdown()
        self._server.server_close()

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace_id == trace_id]


def _decode(body):
    for group in ExportTraceServiceRequest.FromString(body).resource_spans:
        for span in (span for scope in group.scope_spans for span in scope.spans):
            yield SeenSpan(
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.trace_state,
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                _plain(span.attributes),
                {event.name: event.time_unix_nano for event in span.events},
                span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else "",
                _plain(group.resource.attributes),
            )


_TENSORS = """
input { name: "IN" data_type: TYPE_STRING dims: 1 }
output { name: "OUT" data_type: TYPE_STRING dims: 1 }
"""
_STEP = 'step { model_name: "%s" model_version: -1 input_map { key: "IN" value: "%s" } '
_STEP += 'output_map { key: "OUT" value: "%s" } }'
_MODEL = """
import logging, time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([self.answer(request, request.inputs()[0])]) for request in requests]

    def answer(self, request, tensor):
%s
"""
_LEAF = """
        text = tensor.as_numpy()[0].decode()
        if text == "fail":
            raise ValueError("as asked")
        if text == "wait":
            print("waiting")
            for _ in range(6000):
                time.sleep(0 if request.is_cancelled() else 0.01)
        if text == "context":
            text = str(request.trace().get_context())
        if text.startswith("say "):
            print(text)
            pb.Logger.log_warn(text)
            logging.getLogger("mine").error(text)
        return pb.Tensor("OUT", np.array([text.encode()], object))
"""
_CALLER = """
        call = pb.InferenceRequest(
            model_name="leaf", inputs=[tensor], requested_output_names=["OUT"], trace=request.trace()
        )
        return call.exec().output_tensors()[0]
"""


def write_models(repository):
    """`pipeline` is an ensemble of `first` and then `caller`, which calls `leaf`."""
    for name, body in (("first", _LEAF), ("leaf", _LEAF), ("caller", _CALLER)):
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "1/model.py").write_text(_MODEL % body)
        config = f'backend: "python" instance_group {{ kind: KIND_CPU }} {_TENSORS}'
        (repository / name / "config.pbtxt").write_text(config)
    (repository / "pipeline/1").mkdir(parents=True)
    steps = _STEP % ("first", "IN", "between") + _STEP % ("caller", "between", "OUT")
    config = f'platform: "ensemble" {_TENSORS} ensemble_scheduling {{ {steps} }}'
    (repository / "pipeline/config.pbtxt").write_text(config)
    return repository


def document(text, request_id=""):
    return {"id": request_id, "inputs": [{"name": "IN", "datatype": "BYTES", "shape": [1], "data": [text]}]}


def ask(server, model, text="hello", request_id="", **headers):
    return server.http(f"/v2/models/{model}/infer", document(text, request_id), headers)


def _inputs(text):
    return [InferInput("IN", [1], "BYTES").set_data_from_numpy(np.array([text.encode()], object))]


def ask_over_grpc(server, model, text="hello", **options):
    with InferenceServerClient(server.grpc_url) as client:
        return client.infer(model, _inputs(text), **options).as_numpy("OUT")[0].decode()


def stream_over_grpc(server, model, texts, headers):
    with InferenceServerClient(server.grpc_url) as client:
        client.start_stream(lambda result, error: None, headers=headers)
        for text in texts:
            client.async_stream_infer(model, _inputs(text))
        client.stop_stream()
