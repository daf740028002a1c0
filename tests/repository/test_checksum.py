import pytest

from trimaran.model.errors import ServingError
from trimaran.repository.checksum import verify_checksums
from trimaran.repository.read import ReadOptions, read_model

# The published digests of "abc".
MD5 = "900150983cd24fb0d6963f7d28e17f72"
SHA256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


@pytest.fixture
def verify(tmp_path):
    def run(key, value, agent="checksum"):
        folder = tmp_path / "m"
        (folder / "2").mkdir(parents=True)
        for file in (folder / "2/model.py", folder / "table", tmp_path / "outside"):
            file.write_text("abc")
        agents = f'agents {{ name: "{agent}"\n parameters {{ key: "{key}" value: "{value}" }} }}'
        (folder / "config.pbtxt").write_text(f'backend: "python"\nmodel_repository_agents {{ {agents} }}')
        source = read_model(folder, ReadOptions())
        verify_checksums(source)
        return source.warnings

    return run


@pytest.mark.parametrize(
    ("key", "value"),
    [("MD5:table", MD5), ("md5:./2/model.py", f"{MD5.upper()} "), ("SHA256:table", SHA256), ("MD5:1/unserved", MD5)],
)
def test_a_model_whose_files_match_is_accepted(verify, key, value):
    assert verify(key, value) == []


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("MD5:2/model.py", "0" * 32, f"config.pbtxt:3: .* hash for file '2/model.py': expected 0+, got {MD5}"),
        ("SHA256:table", "0" * 64, f"got {SHA256}"),
        ("MD5:tabel", MD5, "missing file .* did you mean 'table'"),
        ("MD5:../outside", MD5, "outside the model's folder"),
        ("MD5:1/../../outside", MD5, "outside the model's folder"),
        ("MD5:a\\0b", MD5, "missing file"),
        ("table", MD5, "as in 'MD5:1/model.onnx'"),
        ("CRC32:table", MD5, "unsupported checksum algorithm 'CRC32'"),
        ("MD5:table", SHA256, "32 hexadecimal digits"),
    ],
)
def test_any_other_is_refused(verify, key, value, expected):
    with pytest.raises(ServingError, match=expected):
        verify(key, value)


def test_another_agent_is_refused(verify):
    with pytest.raises(ServingError, match="only the 'checksum' agent"):
        verify("key", "value", agent="decrypt")
