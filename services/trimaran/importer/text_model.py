"""A transformers model that embeds or classifies text. `trimaran import` copies this file into an entry as model.py.

The weights are in the folder beside it, and config.pbtxt's parameters say what to do with their results.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self.settings = {name: value["string_value"] for name, value in parameters.items()}
        self.embeds = self.settings["task"] == "embedding"
        self.device = f"cuda:{args['model_instance_device_id']}" if args["model_instance_kind"] == "GPU" else "cpu"

        transformers.logging.disable_progress_bar()
        folder, safely = Path(__file__).with_name("weights"), {"local_files_only": True, "trust_remote_code": False}
        kind = transformers.AutoModel if self.embeds else transformers.AutoModelForSequenceClassification
        network, report = kind.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **safely)
        # transformers would go on with random weights. An embedding does not use the pooler's.
        if missing := [key for key in report["missing_keys"] if not (self.embeds and key.startswith("pooler."))]:
            raise ValueError(f"the checkpoint lacks weights that a {type(network).__name__} needs: {min(missing)}")
        self.network = network.to(self.device).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="right", **safely)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        config = self.network.config
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = self.tokenizer.pad_token_id
        most_tokens = min(self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
        self.max_tokens = int(self.settings.get("max_tokens", most_tokens))

    def execute(self, requests: list[Any]) -> list[Any]:
        rows: list[dict[str, Any]] = []
        shares: list[slice | pb_utils.TritonError] = []
        for request in requests:
            try:
                own = self.tokenize(request)
            except ValueError as problem:  # it fails this request, and not its batch
                shares.append(pb_utils.TritonError(str(problem), pb_utils.TritonError.INVALID_ARG))
            else:
                shares.append(slice(len(rows), len(rows) + len(own)))
                rows += own
        outputs = self.run(rows) if rows else {}
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor(name, array[share]) for name, array in outputs.items()])
            if isinstance(share, slice)
            else pb_utils.InferenceResponse(error=share)
            for share in shares
        ]

    def tokenize(self, request: Any) -> list[dict[str, Any]]:
        tensors = (pb_utils.get_input_tensor_by_name(request, name) for name in ("TEXT", "TEXT_PAIR"))
        try:
            columns = [[text.decode() for text in tensor.as_numpy().flat] for tensor in tensors if tensor is not None]
        except UnicodeDecodeError as problem:
            raise ValueError(f"the text must be UTF-8: {problem}") from None
        columns[0] = [self.settings.get("prompt", "") + text for text in columns[0]]
        if self.settings.get("lower_case") == "true":
            columns = [[text.lower() for text in column] for column in columns]
        asked = json.loads(request.parameters()).get("truncate", self.settings.get("truncate"))
        # One token more than the limit shows that a text is too long.
        most_tokens = self.max_tokens if str(asked).lower() == "true" else self.max_tokens + 1
        encoded = self.tokenizer(*columns, truncation=True, max_length=most_tokens)
        for index, tokens in enumerate(encoded["input_ids"]):
            if len(tokens) > self.max_tokens:
                raise ValueError(
                    f"This model's maximum context length is {self.max_tokens} tokens, but text {index} has more; "
                    "split it, or set the parameter 'truncate' to true in the request or in config.pbtxt"
                )
        if not all(encoded["input_ids"]):
            raise ValueError("a text has no tokens; send one that is not empty")
        return [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]

    def run(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        batch = self.tokenizer.pad(rows, return_tensors="pt").to(self.device)
        with torch.inference_mode():
            result = self.network(**batch)
        if self.embeds:
            return self.embed(result.last_hidden_state.float(), batch["attention_mask"])
        return self.classify(result.logits.float())

    def embed(self, tokens: torch.Tensor, mask: torch.Tensor) -> dict[str, Any]:
        lengths, is_padding = mask.sum(1, keepdim=True), mask.unsqueeze(2) == 0
        poolings = {
            "mean": lambda: tokens.masked_fill(is_padding, 0).sum(1) / lengths,
            "max": lambda: tokens.masked_fill(is_padding, -torch.inf).amax(1),
            "cls": lambda: tokens[:, 0],
            "last": lambda: tokens[torch.arange(len(tokens)), lengths[:, 0] - 1],
        }
        vectors = poolings[self.settings["pooling"]]()
        if self.settings["normalize"] == "true":
            vectors = torch.nn.functional.normalize(vectors)
        return {"EMBEDDING": vectors.cpu().numpy(), "num_input_tokens": lengths.int().cpu().numpy()}

    def classify(self, logits: torch.Tensor) -> dict[str, Any]:
        activations = {
            "identity": lambda: logits,
            "sigmoid": logits.sigmoid,
            "softmax": lambda: logits.softmax(1),
            "tanh": logits.tanh,
        }
        scores = activations[self.settings["activation"]]()
        labels = [[self.network.config.id2label[index].encode()] for index in scores.argmax(1).tolist()]
        return {"LABEL": np.array(labels, object), "SCORES": scores.cpu().numpy()}
