"""add_sub on Ray Serve in its high-throughput mode, where each replica has an HTTP port of its own.

In production HAProxy stands before those ports. It listens on every address, so here the load goes straight to the
replicas, in equal shares, which spares Serve that hop. Each replica still opens one gRPC port on every address, which
needs the cluster's token.
"""

import json
import os
import signal
from typing import Any

from load_tests.rivals.apps import HOST, REPLICA_PORTS_FILE, add_sub, parse_arguments
from load_tests.rivals.quiet_ray import start_ray


def main() -> None:
    arguments = parse_arguments()
    os.environ["RAY_SERVE_THROUGHPUT_OPTIMIZED"] = "1"
    start_ray(arguments.folder)

    from ray import serve  # noqa: PLC0415 (after the environment is set)
    from starlette.requests import Request  # noqa: PLC0415
    from starlette.responses import Response  # noqa: PLC0415

    is_batched = arguments.batch_size > 1

    @serve.deployment(
        num_replicas=arguments.workers, max_ongoing_requests=1024, logging_config={"enable_access_log": False}
    )
    class AddSub:
        async def __call__(self, request: Request) -> Response:
            document = await request.body()
            answer = await self.batch(document) if is_batched else add_sub(document)
            return Response(answer, media_type="application/json")

        @serve.batch(max_batch_size=arguments.batch_size, batch_wait_timeout_s=0)
        async def batch(self, documents: list[bytes]) -> list[bytes]:
            return [add_sub(each) for each in documents]

    serve.start(proxy_location="Disabled", http_options={"host": HOST, "port": arguments.http_port})
    serve.run(AddSub.bind())
    draft = arguments.folder / "draft"
    draft.write_text(json.dumps(_replica_ports(serve.context._get_global_client().get_serve_details())))
    draft.rename(arguments.folder / REPLICA_PORTS_FILE)
    signal.pause()


def _replica_ports(details: dict[str, Any]) -> list[int]:
    groups = [group for group in details["target_groups"] if group["protocol"] == "HTTP"]
    return [target["port"] for group in groups for target in group["targets"]]


if __name__ == "__main__":
    main()
