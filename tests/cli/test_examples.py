import hashlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from trimaran.cli.commands import examples
from trimaran.model.errors import ServingError

pytestmark = pytest.mark.slow

ORIGINALS = Path(__file__).parents[2] / "model_repository"
MODELS = ["add_sub", "embed", "embed_encoder", "embed_pooling", "embed_tokenizer", "running_mean"]
WITHOUT_WEIGHTS = ["add_sub", "running_mean"]


def run_offline(directory, *flags, empty_cache=None):
    """Runs the command with the hub's address pointing at a port where nothing listens."""
    code = (
        "import argparse, sys; from trimaran.cli.commands import examples; parser = argparse.ArgumentParser(); "
        "examples.add_arguments(parser); sys.exit(examples.run(parser.parse_args()))"
    )
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{unserved.getsockname()[1]}", "NO_PROXY": "*"}
        if empty_cache:
            environment["HF_HUB_CACHE"] = str(empty_cache)
        command = [sys.executable, "-c", code, directory, *flags]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def models_in(directory):
    return sorted(path.name for path in directory.iterdir() if path.is_dir())


@pytest.fixture
def repository(tmp_path):
    directory = tmp_path / "my models"
    assert examples.write_examples(directory) == MODELS
    return directory


def test_the_repository_is_the_originals_plus_verified_weights(repository):
    for original in ORIGINALS.rglob("*"):
        is_optional = str(original.relative_to(ORIGINALS)).startswith(("chat", "resnet50"))
        if original.is_file() and "__pycache__" not in original.parts and not is_optional:
            assert (repository / original.relative_to(ORIGINALS)).read_bytes() == original.read_bytes()
    for name, download in examples.HUB_EXAMPLES["embed"].downloads.items():
        assert not (repository / name).is_symlink()
        assert hashlib.sha256((repository / name).read_bytes()).hexdigest() == download.sha256
        assert not (ORIGINALS / name).exists()


def test_a_second_run_needs_no_network_or_cache_and_touches_no_model(repository, tmp_path):
    def modification_times():
        return {path: path.stat().st_mtime_ns for path in repository.glob("*/**/*")}

    before = modification_times()
    result = run_offline(repository, empty_cache=tmp_path / "cache")
    assert result.stderr == ""
    assert ", ".join(MODELS) in result.stdout
    assert modification_times() == before


def test_cached_weights_need_no_network(repository, tmp_path):
    assert run_offline(tmp_path / "second").stderr == ""
    assert models_in(tmp_path / "second") == MODELS


def test_with_no_network_and_no_cache_the_rest_is_written(tmp_path):
    result = run_offline(tmp_path / "models", empty_cache=tmp_path / "cache")
    assert "leaving out the 'embed' model: could not download" in result.stderr
    assert models_in(tmp_path / "models") == WITHOUT_WEIGHTS
    assert examples.write_examples(tmp_path / "models") == MODELS


def test_weights_with_another_hash_are_refused(tmp_path, monkeypatch, capsys):
    corrupt = tmp_path / "corrupt"
    corrupt.write_bytes(b"half a download")
    for function in ("try_to_load_from_cache", "get_hf_file_metadata", "hf_hub_download"):
        monkeypatch.setattr(f"huggingface_hub.{function}", lambda *_, **__: str(corrupt))
    assert examples.write_examples(tmp_path / "models") == models_in(tmp_path / "models") == WITHOUT_WEIGHTS
    assert f"has SHA-256 {hashlib.sha256(corrupt.read_bytes()).hexdigest()}" in capsys.readouterr().err


def test_an_edited_file_is_kept_unless_forced(repository):
    model = repository / "add_sub/1/model.py"
    model.write_text("# mine\n")
    assert f"kept '{model}'" in run_offline(repository).stderr
    assert model.read_text() == "# mine\n"
    run_offline(repository, "--force")
    assert model.read_text() == (ORIGINALS / "add_sub/1/model.py").read_text()


def test_a_file_from_an_older_release_is_refreshed(repository):
    name, older = "add_sub/1/model.py", b"# an older release\n"
    (repository / name).write_bytes(older)
    (repository / examples.MANIFEST_NAME).write_text(json.dumps({name: hashlib.sha256(older).hexdigest()}))
    assert run_offline(repository).stderr == ""
    assert (repository / name).read_bytes() == (ORIGINALS / name).read_bytes()


def test_weights_are_never_written_among_the_originals():
    with pytest.raises(ServingError, match="name another folder"):
        examples.write_examples(ORIGINALS)


def test_an_optional_example_comes_when_asked_for_and_is_then_kept_up_to_date(repository):
    assert not list(repository.glob("resnet50*"))
    assert "resnet50" in examples.write_examples(repository, optional=["resnet50"])
    (repository / "resnet50_labels/1/config.json").unlink()
    assert "resnet50_labels" in run_offline(repository).stdout
    assert (repository / "resnet50_labels/1/config.json").exists()
    assert not list(ORIGINALS.rglob("*.safetensors"))


def test_an_example_that_was_asked_for_and_cannot_be_had_is_an_error(repository, tmp_path):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run_offline(repository, "--with", "resnet50", empty_cache=tmp_path / "cache")
    assert "could not download microsoft/resnet-50" in failure.value.stderr
    assert models_in(repository) == MODELS
