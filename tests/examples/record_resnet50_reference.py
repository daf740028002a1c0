"""Records the answers of the reference implementation, Hugging Face's transformers, in resnet50_reference.json."""

import json
from importlib.metadata import distribution
from pathlib import Path

import torch
import transformers
from PIL import Image

processor = transformers.ConvNextImageProcessorPil.from_pretrained("microsoft/resnet-50")
model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
photographs = {}
for name in ("china.jpg", "flower.jpg"):
    image = Image.open(distribution("scikit-learn").locate_file(f"sklearn/datasets/images/{name}"))
    with torch.no_grad():
        best = model(**processor(image, return_tensors="pt")).logits[0].softmax(0).topk(5)
    labels = [model.config.id2label[number] for number in best.indices.tolist()]
    photographs[name] = dict(zip(labels, best.values.tolist(), strict=True))
reference = {"transformers": transformers.__version__, "photographs": photographs}
Path(__file__).with_name("resnet50_reference.json").write_text(json.dumps(reference, indent=2) + "\n")
