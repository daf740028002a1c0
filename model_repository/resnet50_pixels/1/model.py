import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

import triton_python_backend_utils as pb_utils

FORMATS = ("JPEG", "PNG", "WEBP")  # some of Pillow's other readers are not fit for strangers' files
SIDE, SHORT_SIDE = 224, 256
MOST_PIXELS = 64_000_000  # a small file can claim a size that would fill the memory


def pixels_of(file):
    """As the model's authors do it: scale the shorter side to 256, and keep the middle 224 by 224."""
    image = Image.open(io.BytesIO(file), formats=FORMATS)
    width, height = (SHORT_SIDE * side // min(image.size) for side in image.size)
    if max(image.width * image.height, width * height) > MOST_PIXELS:
        raise ValueError(f"{image.width} by {image.height} pixels is too large or too narrow")

    image = ImageOps.exif_transpose(image).convert("RGB")  # a phone may store a photograph on its side
    width, height = (SHORT_SIDE * side // min(image.size) for side in image.size)
    left, top = (width - SIDE) // 2, (height - SIDE) // 2
    return np.asarray(
        image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + SIDE, top + SIDE))
    )


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        files = pb_utils.get_input_tensor_by_name(request, "IMAGE").as_numpy()
        try:
            pixels = np.stack([pixels_of(file) for file in files.flat])
        except UnidentifiedImageError:
            return refusal("IMAGE must hold the bytes of a JPEG, PNG or WebP file")
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as problem:
            return refusal(f"IMAGE cannot be decoded: {problem}")
        return pb_utils.InferenceResponse([pb_utils.Tensor("pixels", pixels)])


def refusal(message):
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG))
