"""However an editor or a shell saved a file, it gives what the clean one gives."""

import codecs

import pytest

from tests.repository.config.models import assert_says, load, python_model, refusal

FILES = {
    "config.pbtxt": """\
# Modèle
backend: "python"
input { name: "X" data_type: TYPE_FP32 dims: [4] }
output { name: "Y" data_type: TYPE_FP32 dims: [4] label_filename: "labels.txt" }
""",
    "trimaran.yaml": "# Réglages\nthreads: 2\nqueue:\n  timeout_ms: 250\n",
    "labels.txt": "great white shark\ncafé\n\ntench, Tinca tinca\n",
}

SAVES = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CRLF converted twice": lambda text: text.replace("\n", "\r\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 1).encode(),
    "no final line end": lambda text: text.rstrip().encode(),
    "blank lines at the end": lambda text: f"{text}\n\n".encode(),
    "DOS end of file": lambda text: f"{text}\x1a".encode(),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "joined, each with its mark": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
    "PowerShell": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 BE": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16 LE without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-16 BE without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "Windows-1252": lambda text: text.encode("cp1252"),
}


@pytest.fixture
def clean(tmp_path):
    return load(python_model(tmp_path / "clean/m", files=FILES))


def test_the_clean_files(clean):
    assert clean.config.output[0].dims == [4]
    assert clean.settings.queue.timeout_ms == 250
    assert clean.labels == {"Y": ["great white shark", "café", "", "tench, Tinca tinca"]}
    assert clean.warnings == []


@pytest.mark.parametrize("save", SAVES)
def test_every_file_saved_another_way(tmp_path, clean, save):
    loaded = load(python_model(tmp_path / "m", files={name: SAVES[save](text) for name, text in FILES.items()}))
    assert loaded._replace(warnings=[]) == clean
    assert len(loaded.warnings) == (save == "Windows-1252")  # the labels' encoding is a guess


@pytest.mark.parametrize("save", SAVES)
def test_line_numbers_are_the_editors(tmp_path, save):
    folder = python_model(tmp_path / "m", SAVES[save](FILES["config.pbtxt"].replace("dims", "dim", 1)))
    assert_says(refusal(folder), "m/config.pbtxt:3: input[0].dim", "did you mean 'dims'?")


@pytest.mark.parametrize(
    ("comment", "encoding"),
    [
        ("模型 تعليق מודל मॉडल 🙂", "utf-8"),
        ("模型 تعليق מודל मॉडल 🙂", "utf-16"),
        ("模型配置", "gbk"),
        ("表示ソース", "shift_jis"),  # second bytes that are backslashes
        ("모델 설정", "euc-kr"),
        ("Настройки Ѓ…", "cp1251"),
    ],
)
def test_comments_in_any_script(tmp_path, clean, comment, encoding):
    names = ("config.pbtxt", "trimaran.yaml")
    commented = {name: FILES[name].partition("\n")[2].replace("\n", f" # {comment}\n") for name in names}
    files = FILES | {name: text.encode(encoding) for name, text in commented.items()}
    assert load(python_model(tmp_path / "m", files=files)) == clean


@pytest.mark.parametrize("name", FILES)
def test_utf_16_that_is_cut_short_is_refused(tmp_path, name):
    folder = python_model(tmp_path / "m", files=FILES | {name: FILES[name].encode("utf-16")[:-1]})
    assert_says(refusal(folder), f"m/{name}", "damaged UTF-16", "save the file as UTF-8")


def test_a_setting_that_is_not_utf_8_gets_a_warning(tmp_path):
    settings = "probe:\n  inputs: {X: [café]}\n".encode("cp1252")
    config = FILES["config.pbtxt"].replace("TYPE_FP32 dims: [4]", "TYPE_STRING dims: [1]", 1)
    loaded = load(python_model(tmp_path / "m", files=FILES | {"config.pbtxt": config, "trimaran.yaml": settings}))
    assert "café" in repr(loaded.settings)
    assert_says(*loaded.warnings, "m/trimaran.yaml", "is read as Windows-1252")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_labels_in_utf_16_that_nothing_marks_as_such_are_refused(tmp_path, encoding):
    folder = python_model(tmp_path / "m", files=FILES | {"labels.txt": "猫\ndog\n".encode(encoding)})
    assert_says(refusal(folder), "m/config.pbtxt:4: output[0].label_filename", "UTF-16", "save it as UTF-8")


def test_a_label_is_its_whole_line(tmp_path):
    """In a vocabulary, spaces and Unicode's other line breaks are classes."""
    labels = [" ", "the ", "a\u2028b", "\x0c", "# no comment"]
    assert load(python_model(tmp_path / "m", files=FILES | {"labels.txt": "\n".join(labels)})).labels == {"Y": labels}
