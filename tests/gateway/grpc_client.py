"""Messages for the gateway's test models, and a gRPC client that does only what it is told."""

import socket

import ngh2
import numpy as np
from tritonclient.grpc import service_pb2

from tests.support.server import HOST, TIMEOUT_S

MODEL_INFER = "/inference.GRPCInferenceService/ModelInfer"
MODEL_STREAM_INFER = "/inference.GRPCInferenceService/ModelStreamInfer"


def request(model, data, **parameters):
    array = np.array(data, np.int32)
    return service_pb2.ModelInferRequest(
        model_name=model,
        inputs=[{"name": "X", "datatype": "INT32", "shape": array.shape}],
        raw_input_contents=[array.tobytes()],
        parameters={name: {"string_param": str(value)} for name, value in parameters.items()},
    )


def values(response):
    return np.frombuffer(response.raw_output_contents[0], np.int32)


class BareClient:
    """It has no timers of its own, and reads and answers the server only in `read_until`."""

    def __init__(self, server, window_bytes=65_535):
        self.h2, self.seen = ngh2.Connection(ngh2.Role.CLIENT), []
        self.h2.initiate_connection({ngh2.Setting.INITIAL_WINDOW_SIZE: window_bytes})
        self.h2.set_local_window_size(window_bytes)
        self.socket = socket.create_connection((HOST, server.grpc_port), TIMEOUT_S)
        self.flush()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def open(self, path, *headers):
        target = [(b":method", b"POST"), (b":scheme", b"http"), (b":path", path.encode()), (b":authority", b"test")]
        stream_id = self.h2.send_request(
            [*target, (b"content-type", b"application/grpc"), (b"te", b"trailers"), *headers]
        )
        self.flush()
        return stream_id

    def infer(self, message, *headers):
        framed = b"\0" + message.ByteSize().to_bytes(4) + message.SerializeToString()
        self.h2.send_data(self.open(MODEL_INFER, *headers), framed, end_stream=True)
        self.flush()

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def read_until(self, kind):
        """Returns the events of that kind, once there is one."""
        while not (found := [event for event in self.seen if isinstance(event, kind)]):
            data = self.socket.recv(65_536)
            assert data, f"closed before {kind.__name__}"
            self.h2.receive_data(data)
            self.flush()
            self.seen += self.h2.events()
        return found

    def status(self):
        """Of a call that has sent a message."""
        (trailers,) = self.read_until(ngh2.TrailersReceived)
        return dict(trailers.headers)[b"grpc-status"]

    def body(self):
        assert self.status() == b"0"
        return b"".join(event.data for event in self.read_until(ngh2.DataReceived))
