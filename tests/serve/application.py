"""Runs in a process of its own, which is the driver of a real Ray cluster with Serve on it."""

import re
from pathlib import Path

from load_tests.rivals.quiet_ray import start_ray

PAGE = Path(__file__).parents[2] / "docs/guides/ray-serve.md"


def start(folder, http_port):
    start_ray(Path(folder))
    from ray import serve  # noqa: PLC0415 (after the environment is set)

    serve.start(http_options={"host": "127.0.0.1", "port": http_port})


def call(pickled):
    from ray import cloudpickle  # noqa: PLC0415

    return cloudpickle.loads(pickled)()


def run_the_page(grpc_url):
    """Each example becomes an application, at /0 and /1."""
    from ray import serve  # noqa: PLC0415

    names, targets = {"__name__": "example"}, []
    for number, example in enumerate(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)):
        exec(example.replace("localhost:8001", grpc_url), names)
        targets.append(serve.RunTarget(names["app"], name=f"page{number}", route_prefix=f"/{number}"))
    serve.run_many(targets)
