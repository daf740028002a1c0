"""Runs in a pod, since a Service answers only inside its cluster. No call is ever retried.

Usage: client.py load HOST        calls until standard input ends, and prints a line of JSON for each call
       client.py call HOST        one call
       client.py sequence HOST... one sequence, through each host in turn
"""

import http.client
import itertools
import json
import random
import select
import sys
import threading
import time

import numpy as np

sys.modules["rapidjson"] = json  # tritonclient is copied into the pod, without this compiled package
import tritonclient.grpc as triton  # noqa: E402

CALL_TIMEOUT_S = 60
LONGEST_LOAD_S = 900


def tensor(name, datatype, array):
    return triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array)


def over_grpc(host):
    client = triton.InferenceServerClient(f"{host}:8001")

    def call(number):
        inputs = [tensor("NUMBER", "INT32", np.array([number], np.int32))]
        result = client.infer("sleepy", inputs, client_timeout=CALL_TIMEOUT_S)
        assert result.as_numpy("NUMBER_AGAIN") == number
        return result.as_numpy("INSTANCE")[0].decode()

    return call


def over_http(host):
    connection = http.client.HTTPConnection(host, 8000, timeout=CALL_TIMEOUT_S)

    def call(number):
        body = {"inputs": [{"name": "NUMBER", "datatype": "INT32", "shape": [1], "data": [number]}]}
        try:
            connection.request("POST", "/v2/models/sleepy/infer", json.dumps(body))
            answer = json.load(connection.getresponse())
        except (OSError, http.client.HTTPException):
            connection.close()
            raise
        assert "outputs" in answer, answer
        outputs = {output["name"]: output["data"][0] for output in answer["outputs"]}
        assert outputs["NUMBER_AGAIN"] == number
        return outputs["INSTANCE"]

    return call


def running_means(clients, values, pause_s=0.0):
    sequence_id, means = random.getrandbits(63), []
    for value, client in zip(values, itertools.cycle(clients)):
        result = client.infer(
            "running_mean",
            [tensor("VALUE", "FP32", np.array([[value]], np.float32))],
            sequence_id=sequence_id,
            sequence_start=not means,
            sequence_end=len(means) == len(values) - 1,
            client_timeout=CALL_TIMEOUT_S,
        )
        means.append(result.as_numpy("MEAN").item())
        time.sleep(pause_s)
    return means


def in_sequences(host):
    client = triton.InferenceServerClient(f"{host}:8001")

    def call(_):
        means = running_means([client], [2, 4, 6, 8], pause_s=0.2)
        assert means == [2, 3, 4, 5], means

    return call


def load(host):
    stopping, printing = threading.Event(), threading.Lock()

    def keep_calling(connect):
        call, number = connect(host), 0
        while not stopping.is_set():
            number += 1
            try:
                outcome = {"instance": call(number)}
            except Exception as error:
                outcome = {"error": f"{time.strftime('%X')} {connect.__name__}: {error!r} {error}"}
                time.sleep(0.2)
            with printing:
                print(json.dumps({"time_s": time.time()} | outcome), flush=True)

    for connect in [over_grpc] * 5 + [over_http, in_sequences]:
        threading.Thread(target=keep_calling, args=[connect]).start()
    select.select([sys.stdin], [], [], LONGEST_LOAD_S)
    stopping.set()


match sys.argv[1:]:
    case ["load", host]:
        load(host)
    case ["call", host]:
        print(over_grpc(host)(1))
    case ["sequence", *hosts]:
        print(running_means([triton.InferenceServerClient(f"{host}:8001") for host in hosts], range(2, 21, 2)))
    case _:
        sys.exit(__doc__)
