"""`helm test`: the Service answers over gRPC and HTTP, and every model that is meant to be loaded becomes ready."""

import json
import socket
import sys
import time
from urllib.request import Request, urlopen

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

PATIENCE_S = 240  # helm waits 300


def check(host: str, http_port: str, grpc_port: str, guarded: str = "") -> tuple[list[str], bool]:
    """What is wrong, and whether waiting may cure it."""
    try:
        if guarded:  # this pod has no credential, but a Service leads only to gateways that are ready
            for port in (http_port, grpc_port):
                socket.create_connection((host, int(port)), 10).close()
            print("a gateway is ready; with TLS or authentication on, the models are not checked", flush=True)
            return [], False
        with grpc.insecure_channel(f"{host}:{grpc_port}") as channel:
            health = HealthStub(channel).Check(HealthCheckRequest(), timeout=10)
        with urlopen(Request(f"http://{host}:{http_port}/v2/repository/index", method="POST"), timeout=10) as response:
            index = json.load(response)
    except (OSError, grpc.RpcError) as error:
        return [f"{host} does not answer: {error}"], True
    if health.status != HealthCheckResponse.SERVING:
        return [f"{host} is not ready"], True
    if not index:
        return ["the repository has no models"], False
    wanted = [model for model in index if "state" in model and model.get("reason") != "unloaded"]
    unready = [model for model in wanted if model["state"] != "READY"]
    print(f"{len(wanted) - len(unready)} of {len(wanted)} models are ready", flush=True)
    faults = [f"{model['name']} is {model['state']}: {model.get('reason', '')}" for model in unready]
    return faults, any(model["state"] != "UNAVAILABLE" for model in unready)


deadline = time.monotonic() + PATIENCE_S
while True:
    faults, may_pass = check(*sys.argv[1:])
    if not (faults and may_pass) or time.monotonic() > deadline:
        sys.exit("\n".join(faults) or None)
    time.sleep(2)
