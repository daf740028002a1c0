"""What to do about an engine that does not load. TensorRT gives the cause only in its log."""

_NOT_AN_ENGINE = "the file may be cut short, or not an engine for TensorRT {version}: build it again with trtexec"
_OTHER_VERSION = "it was built with another version of TensorRT: build it again with {version}, or install that version"
_OTHER_GPU = (
    "it was built for another GPU than this {gpu}, of compute capability {capability}: build it on such a GPU, "
    "and name one engine for each kind of GPU in cc_model_filenames"
)
_NO_PLUGIN = "it needs a plugin: pass its library in --backend-config=tensorrt,plugins=PATH"

# By a phrase in TensorRT's log; the first that is found decides.
ADVICE = {
    "not compatible with this version of TensorRT": _OTHER_VERSION,
    "Version tag does not match": _OTHER_VERSION,
    "generated on an incompatible device": _OTHER_GPU,
    "not compatible with this hardware-compatible engine": _OTHER_GPU,
    "Platform specific tag mismatch": "it was built for another operating system or CPU: build it on this one",
    "getEngineHostCodeAllowed": (
        "it is version-compatible, so it carries code of its own: if you trust it, pass "
        "--backend-config=tensorrt,version-compatible=true"
    ),
    "Cannot find plugin": _NO_PLUGIN,
    "Cannot deserialize plugin": _NO_PLUGIN,
    "OutOfMemory": "the GPU is out of memory, with {free_mib} MiB free: unload a model, or run fewer instances",
}


def advise(log: str, *, version: str, gpu: str, capability: str, free_bytes: int) -> str:
    advice = next((advice for phrase, advice in ADVICE.items() if phrase in log), _NOT_AN_ENGINE)
    return advice.format(version=version, gpu=gpu, capability=capability, free_mib=free_bytes >> 20)
