"""Language models: token streaming and continuous batching, on transformers or vLLM."""

import os

# These libraries reach outward unless they are told not to, and read these when they are imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # which asks the hub to convert a checkpoint
os.environ.setdefault("USE_HUB_KERNELS", "0")  # which downloads compiled code, even for a local model
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
