"""The variables that keep libraries from reaching outward. The tests set them for themselves, and for no server."""

import os

OPT_OUTS = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "USE_HUB_KERNELS": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def without_opt_outs():
    """The environment for Trimaran, which must set them itself."""
    return {name: value for name, value in os.environ.items() if name not in OPT_OUTS}
