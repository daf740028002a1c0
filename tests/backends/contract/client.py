"""Arrays in, arrays out, through Triton's own gRPC client."""

from concurrent.futures import Future

import numpy as np
import tritonclient.grpc as triton
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.server import TIMEOUT_S
from trimaran.model.datatypes import datatype_of, numpy_dtype


class Client(triton.InferenceServerClient):
    def submit(self, model, arrays, outputs=()):
        future = Future()

        def finish(result, error):
            if error:
                future.set_exception(error)
            else:
                future.set_result(result)

        inputs = [_input(name, array) for name, array in arrays.items()]
        wanted = [triton.InferRequestedOutput(name) for name in outputs]
        self.async_infer(model, inputs, finish, outputs=wanted, client_timeout=TIMEOUT_S)
        return lambda: _arrays(future.result())

    def run(self, model, arrays, outputs=()):
        return self.submit(model, arrays, outputs)()

    def executions(self, model):
        return self.get_inference_statistics(model).model_stats[0].execution_count

    def why_unavailable(self, model):
        [entry] = [entry for entry in self.get_model_repository_index().models if entry.name == model]
        assert entry.state == "UNAVAILABLE"
        return entry.reason


def _input(name, array):
    tensor = triton.InferInput(name, array.shape, datatype_of(array.dtype))
    tensor.set_data_from_numpy(array)
    return tensor


def _arrays(result):
    return {
        output.name: result.as_numpy(output.name).astype(numpy_dtype(output.datatype))
        for output in result.get_response().outputs
    }


def assert_same(actual, expected):
    """Only FP32 is computed on. Every other type must come back bit for bit."""
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        if array.dtype == np.float32:
            assert_allclose(actual[name], array, rtol=1e-5, atol=1e-6, err_msg=name, strict=True)
        elif array.dtype.kind in "OU":
            encode = np.frompyfunc(lambda text: text if isinstance(text, bytes) else text.encode(), 1, 1)
            assert actual[name].tolist() == encode(array).tolist(), name
        else:
            assert_array_equal(actual[name], array, err_msg=name, strict=True)
