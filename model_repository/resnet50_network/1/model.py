from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

BLOCKS_PER_STAGE = (3, 4, 6, 3)
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's red, green and blue


def convolution(weights, name, stride=1):
    """With the batch normalisation that follows it folded in."""
    mean, variance, gain, offset = (
        weights[f"{name}.normalization.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
    )
    scale = gain / torch.sqrt(variance + 1e-5)
    kernel = weights[f"{name}.convolution.weight"] * scale.view(-1, 1, 1, 1)
    outputs, inputs, size, _ = kernel.shape
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2)
    layer.load_state_dict({"weight": kernel, "bias": offset - mean * scale})
    return layer


class Bottleneck(nn.Module):
    def __init__(self, weights, stage, number):
        super().__init__()
        name = f"resnet.encoder.stages.{stage}.layers.{number}"
        stride = 2 if stage > 0 and number == 0 else 1
        self.narrow = convolution(weights, f"{name}.layer.0")
        self.filter = convolution(weights, f"{name}.layer.1", stride)
        self.widen = convolution(weights, f"{name}.layer.2")
        self.shortcut = convolution(weights, f"{name}.shortcut", stride) if number == 0 else nn.Identity()

    def forward(self, features):
        return self.widen(self.filter(self.narrow(features).relu_()).relu_()).add_(self.shortcut(features)).relu_()


class ResNet50(nn.Module):
    def __init__(self):
        super().__init__()
        weights = load_file(Path(__file__).with_name("model.safetensors"))
        self.register_buffer("mean", 255 * torch.tensor(MEAN))
        self.register_buffer("deviation", 255 * torch.tensor(DEVIATION))
        self.stem = convolution(weights, "resnet.embedder.embedder", stride=2)
        self.blocks = nn.Sequential(
            *(Bottleneck(weights, stage, n) for stage, blocks in enumerate(BLOCKS_PER_STAGE) for n in range(blocks))
        )
        self.classifier = nn.Linear(2048, 1000)
        self.classifier.load_state_dict({part: weights[f"classifier.1.{part}"] for part in ("weight", "bias")})
        self.to(memory_format=torch.channels_last)  # which is how the pixels arrive

    def forward(self, pixels):
        image = ((pixels - self.mean) / self.deviation).permute(0, 3, 1, 2)
        features = nn.functional.max_pool2d(self.stem(image).relu_(), 3, stride=2, padding=1)
        return self.classifier(self.blocks(features).mean(dim=(2, 3)))
