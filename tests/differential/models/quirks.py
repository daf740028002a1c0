"""Does the odd thing that the ASK input names, or fails with the error code that it names."""

import numpy as np

import triton_python_backend_utils as pb_utils

NUMBERS = np.arange(6, dtype=np.int32)


def answer(**outputs):
    return [pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])]


def from_dlpack(source):
    return [pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("Y", source)])]


def fail(*arguments):
    return [pb_utils.InferenceResponse(error=pb_utils.TritonError(*arguments))]


def throw(error):
    raise error


QUIRKS = {
    "strided": lambda: answer(Y=NUMBERS[::2]),
    "transposed": lambda: answer(Y=NUMBERS.reshape(2, 3).T),
    "empty": lambda: answer(Y=NUMBERS[:0]),
    "other type": lambda: answer(Y=NUMBERS.astype(np.float64)),
    "no outputs": answer,
    "extra output": lambda: answer(Y=NUMBERS, UNLISTED=NUMBERS),
    "other order": lambda: answer(WORDS=np.array([b"a"], object), Y=NUMBERS),
    "str objects": lambda: answer(WORDS=np.array(["é", ""], object)),
    "fixed-width bytes": lambda: answer(WORDS=np.array([b"a", b"bcd"])),
    "dlpack capsule": lambda: from_dlpack(pb_utils.Tensor("Y", NUMBERS).to_dlpack()),
    "dlpack array": lambda: from_dlpack(NUMBERS),
    "parameters": lambda: [pb_utils.InferenceResponse([], parameters={"count": 1, "word": "a", "flag": True})],
    "error": lambda: fail("it went wrong"),
    "error in many scripts": lambda: fail('100% "échec" 失败\nnext line'),
    "raise": lambda: throw(ValueError("it blew up")),
    "model exception": lambda: throw(pb_utils.TritonModelException("it gave up")),
    "no list": tuple,
    "too few responses": list,
    "not a response": lambda: ["text"],
}


class TritonPythonModel:
    def execute(self, requests):
        quirk = requests[0].inputs()[0].as_numpy().item().decode()
        return QUIRKS[quirk]() if quirk in QUIRKS else fail("it went wrong", getattr(pb_utils.TritonError, quirk))
