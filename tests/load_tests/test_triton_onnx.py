"""The ONNX Runtime backend that Triton races with gives each request its own right answer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from tritonclient import grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from load_tests.calls import checked_call
from load_tests.models import IMAGE_IN, IMAGE_IN_OUT, MLP, timed_questions, write_library, write_repository
from load_tests.servers import HOST, serving
from tests.support.server import TIMEOUT_S, peer, wait_until

pytestmark = pytest.mark.slow

RACED = (MLP, IMAGE_IN, IMAGE_IN_OUT)
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
# Like MiniLM, it takes several INT64 inputs of any length, and gives a vector for each token.
LOOKUP = """
<ir_version: 8, opset_import: ["": 17]>
lookup (int64[rows, length] IDS, int64[rows, length] OFFSETS) => (float[rows, length, 3] VECTORS, int64[rows] LARGEST)
<float[4, 3] TABLE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}> {
    PLACES = Sub(IDS, OFFSETS)
    VECTORS = Gather(TABLE, PLACES)
    LARGEST = ReduceMax<axes = [1], keepdims = 0>(IDS)
}"""
CONFIGS = {
    # It waits for a full batch.
    "batched": """max_batch_size: 6 dynamic_batching { max_queue_delay_microseconds: 600000000 }
        input [{ name: "OFFSETS" data_type: TYPE_INT64 dims: -1 }, { name: "IDS" data_type: TYPE_INT64 dims: -1 }]
        output { name: "VECTORS" data_type: TYPE_FP32 dims: [-1, 3] }
        output { name: "LARGEST" data_type: TYPE_INT64 dims: 1 reshape { shape: [] } }""",
    "unbatched": """input { name: "IDS" data_type: TYPE_INT64 dims: [-1, -1] }
        input { name: "OFFSETS" data_type: TYPE_INT64 dims: [-1, -1] }
        output { name: "VECTORS" data_type: TYPE_FP32 dims: [-1, -1, 3] }""",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    command = [peer("tritonserver-onnx")]
    library, repository = tmp_path_factory.mktemp("library"), tmp_path_factory.mktemp("repository")
    write_library(library, set(RACED))
    for model in RACED:
        write_repository(library, repository, model, 2, for_triton=True)
    for name, config in CONFIGS.items():
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "config.pbtxt").write_text(f'backend: "onnxruntime" {config}')
        onnx.save(onnx.parser.parse_model(LOOKUP), repository / name / "1/model.onnx")
    with serving(command, repository) as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"{HOST}:{server.ports['grpc']}") as client:
        yield client


def inputs(ids, offsets):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in (("IDS", ids), ("OFFSETS", offsets))
    ]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("model", RACED, ids=lambda model: model.name)
def test_the_raced_models_agree_with_numpy(server, model, protocol, tmp_path):
    for question in timed_questions(model, tmp_path, 8):
        assert checked_call(server, protocol, model.name, question).answer_bytes > question.expected["Y"].nbytes


def test_a_batch_is_run_once_and_split_by_rows(client):
    random = np.random.default_rng(0)
    for length in (2, 50, 5):  # the buffers grow, and are then used in part
        places = [random.integers(0, 4, (rows, length)) for rows in (1, 3, 2)]
        ids = [random.integers(0, 1000, each.shape) for each in places]
        wanted = (None, [triton.InferRequestedOutput("VECTORS")], None)
        with ThreadPoolExecutor(3) as threads:
            answers = [
                threads.submit(client.infer, "batched", inputs(a, a - b), outputs=names, client_timeout=TIMEOUT_S)
                for a, b, names in zip(ids, places, wanted, strict=True)
            ]
        for answer, own_places, own_ids, names in zip(answers, places, ids, wanted, strict=True):
            np.testing.assert_array_equal(answer.result().as_numpy("VECTORS"), TABLE[own_places], strict=True)
            largest = None if names else own_ids.max(axis=1, keepdims=True)
            np.testing.assert_array_equal(answer.result().as_numpy("LARGEST"), largest, strict=True)

    def counts():
        (statistics,) = client.get_inference_statistics("batched").model_stats
        return statistics.inference_count, statistics.execution_count

    wait_until(lambda: counts() == (18, 3))


def test_a_failed_run_is_an_error_and_the_next_is_served(client):
    ids = np.array([[3, 0], [1, 2]])
    with pytest.raises(InferenceServerException, match="out of data bounds"):
        client.infer("unbatched", inputs(ids + 10, 0 * ids))
    np.testing.assert_array_equal(client.infer("unbatched", inputs(ids, 0 * ids)).as_numpy("VECTORS"), TABLE[ids])
