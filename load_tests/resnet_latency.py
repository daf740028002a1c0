"""ResNet-50 on a GPU: latency at a fixed rate of single images, which arrive at random whatever the server does."""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import uvloop

from load_tests import resnet
from load_tests.client import Exchange, connected
from load_tests.report import print_table, progress
from load_tests.servers import BenchmarkError, Server, serving, trimaran_command
from trimaran.model.errors import ServingError
from trimaran.model.tensor import Array

_TOLERANCES = {"fp32": 0.01, "tf32": 0.25, "fp16": 0.25, "bf16": 0.65}  # in a logit, against FP32 on the CPU
_CONNECTIONS = 128


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m load_tests.resnet_latency", description=__doc__)
    parser.add_argument("--launcher", choices=("ray", "process"), default="ray")
    parser.add_argument("--rate", type=float, default=1000, help="requests/s")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--precision", choices=list(_TOLERANCES), default="fp16")
    parser.add_argument("--instances", type=int, default=1)
    parser.add_argument("--max-batch-size", type=int, default=32)
    parser.add_argument("--gpu", default="0", help="its id; or 'none', to try the command on the CPU at a low rate")
    arguments = parser.parse_args()

    kind = "KIND_CPU" if arguments.gpu == "none" else f"KIND_GPU, gpus: [{arguments.gpu}]"
    with tempfile.TemporaryDirectory() as library, tempfile.TemporaryDirectory() as repository:
        network = resnet.fetch_network(Path(library))
        resnet.write_repository(
            network,
            Path(repository),
            group=f"count: {arguments.instances}, kind: {kind}",
            batch_rows=arguments.max_batch_size,
            settings=f"precision: {arguments.precision}",
        )
        with (Path(repository) / resnet.NETWORK / "config.pbtxt").open("a") as config:
            config.writelines(map(_warm_up_sample, range(1, arguments.max_batch_size + 1)))
        with serving(trimaran_command(arguments.launcher), Path(repository)) as server:
            with resnet.own_process() as process:
                exchanges = process.submit(resnet.exchanges, network, _TOLERANCES[arguments.precision]).result()
            progress(f"Offering {arguments.rate:g} requests/s for {arguments.seconds:g} s")
            latencies_ms = 1000 * uvloop.run(_offer(server, exchanges, arguments.rate, arguments.seconds))
            statistics = json.loads(server.http(f"/v2/models/{resnet.NETWORK}/stats")[1])["model_stats"][0]

    if refused := int(np.isinf(latencies_ms).sum()):
        raise BenchmarkError(f"{refused} of {len(latencies_ms)} requests were refused")
    device = "the CPU" if arguments.gpu == "none" else f"GPU {arguments.gpu}"
    print(f"\nResNet-50 in PyTorch, {arguments.precision}, on {device}, with the {arguments.launcher} launcher")
    percentiles = (50, 90, 99)
    row = [
        f"{arguments.rate:g}",
        f"{len(latencies_ms):,}",
        f"{statistics['inference_count'] / statistics['execution_count']:.1f}",
        *(f"{value:.2f}" for value in np.percentile(latencies_ms, percentiles)),
    ]
    print_table(["Requests/s", "Right answers", "Mean batch", *(f"p{each} ms" for each in percentiles)], [row])
    return 0


def _warm_up_sample(rows: int) -> str:
    """cuDNN picks its kernels anew for each batch size."""
    pixels = "{ data_type: TYPE_UINT8, dims: [224, 224, 3], zero_data: true }"
    return f'model_warmup {{ name: "{rows}", batch_size: {rows}, inputs {{ key: "pixels", value {pixels} }} }}\n'


async def _offer(server: Server, exchanges: Sequence[Exchange], rate: float, duration_s: float) -> Array:
    gaps_s = np.random.default_rng(0).exponential(1 / rate, max(1, round(rate * duration_s)))
    async with connected(server.ports["http"], _CONNECTIONS) as client:
        return await client.offer(exchanges, np.cumsum(gaps_s).tolist())


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchmarkError, ServingError) as error:
        sys.exit(f"error: {error}")
