import io
import json
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import ExifTags, Image
from tritonclient.utils import InferenceServerException

from tests.backends.contract.client import Client
from tests.support.server import Server
from trimaran.cli.commands.examples import write_examples

pytestmark = pytest.mark.slow

REFERENCE = json.loads(Path(__file__).with_name("resnet50_reference.json").read_text())["photographs"]


def photograph(name):
    return Path(distribution("scikit-learn").locate_file(f"sklearn/datasets/images/{name}")).read_bytes()


def encoded(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


PALACE = Image.open(io.BytesIO(photograph("china.jpg")))


@pytest.fixture(scope="module")
def classify(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    write_examples(repository, optional=["resnet50"])
    flags = "--model-control-mode=explicit", "--load-model=resnet50"
    with Server(repository, *flags) as server, Client(server.grpc_url) as client:
        yield lambda *files: client.run("resnet50", {"IMAGE": np.array([[file] for file in files], object)})


def assert_like_the_reference(answer, names):
    assert [[label.decode() for label in row] for row in answer["LABELS"]] == [list(REFERENCE[name]) for name in names]
    assert_allclose(answer["PROBABILITIES"], [list(REFERENCE[name].values()) for name in names], rtol=1e-3)


def test_photographs_get_the_answers_of_the_reference_implementation(classify):
    answer = classify(*map(photograph, REFERENCE))
    assert answer["LABELS"][0, 0] == b"palace"
    assert_like_the_reference(answer, REFERENCE)


def test_a_photograph_stored_on_its_side_is_turned_upright(classify):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    on_its_side = encoded(PALACE.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)
    assert_like_the_reference(classify(on_its_side), ["china.jpg"])


def test_other_colour_modes_and_formats(classify):
    files = [encoded(PALACE.convert(mode), kind) for mode, kind in (("CMYK", "JPEG"), ("RGBA", "WEBP"), ("L", "JPEG"))]
    assert all(b"palace" in labels for labels in classify(*files)["LABELS"].tolist())


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        (b"", "must hold the bytes of a JPEG"),
        (encoded(PALACE, "BMP"), "must hold the bytes of a JPEG"),
        (photograph("china.jpg")[:50_000], "cannot be decoded: image file is truncated"),
        (encoded(Image.new("1", (9000, 9000)), "PNG"), "9000 by 9000 pixels is too large"),
        (encoded(Image.new("1", (1, 60_000)), "PNG"), "too narrow"),
    ],
    ids=["empty", "bitmap", "truncated", "huge", "narrow"],
)
def test_a_bad_image_is_refused_with_the_cause(classify, file, problem):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{problem}"):
        classify(file)
