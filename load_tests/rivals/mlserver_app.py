"""add_sub on MLServer, which speaks KServe's JSON and gRPC itself."""

import json
import os
import sys

from mlserver import MLModel
from mlserver.cli import main as run_mlserver
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse

from load_tests.rivals.apps import HOST, parse_arguments

_BATCH_WAIT_S = 0.001


class AddSub(MLModel):
    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        inputs = {each.name: NumpyCodec.decode_input(each) for each in payload.inputs}
        a, b = inputs["INPUT0"], inputs["INPUT1"]
        outputs = [NumpyCodec.encode_output("OUTPUT0", a + b), NumpyCodec.encode_output("OUTPUT1", a - b)]
        return InferenceResponse(model_name=self.name, outputs=outputs)


def main() -> None:
    arguments = parse_arguments()
    server = {
        "host": HOST,
        "http_port": arguments.http_port,
        "grpc_port": arguments.grpc_port,
        "parallel_workers": arguments.workers,  # with 0, the model runs in the server's own process
        "debug": False,  # also the access log
        "gzip_enabled": False,
        "metrics_endpoint": None,
    }
    model = {"name": "add_sub", "implementation": "load_tests.rivals.mlserver_app.AddSub"}
    if arguments.batch_size > 1:
        model |= {"max_batch_size": arguments.batch_size, "max_batch_time": _BATCH_WAIT_S}
    (arguments.folder / "settings.json").write_text(json.dumps(server))
    (arguments.folder / "model-settings.json").write_text(json.dumps(model))
    os.chdir(arguments.folder)  # it makes its working folders here
    sys.argv[1:] = ["start", "."]
    run_mlserver()


if __name__ == "__main__":
    main()
