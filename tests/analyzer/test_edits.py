"""Edits keep the user's comments, layout and encoding."""

import pytest
from msgspec.structs import replace

from trimaran.analyzer.results import Settings
from trimaran.analyzer.tuning import edits
from trimaran.analyzer.tuning.model_files import ModelFiles
from trimaran.model.errors import ServingError
from trimaran.repository.config.pbtxt import parse_config
from trimaran.repository.config.settings import parse_settings

OLD = Settings(max_batch_size=4, instances=1)
WAITING = replace(OLD, max_queue_delay_us=9, preferred_batch_sizes=(2, 4))
EAGER = replace(OLD, max_queue_delay_us=0)
THREE = replace(OLD, instances=3)
DELAY = "max_queue_delay_microseconds"


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (
            "# max_batch_size: 4\nmax_batch_size :4 # why",
            OLD,
            replace(OLD, max_batch_size=16),
            "# max_batch_size: 4\nmax_batch_size :16 # why",
        ),
        ('name: "count: 1"', OLD, THREE, 'name: "count: 1"\ninstance_group [{ count: 3 }]\n'),
        (
            "instance_group [ { kind: KIND_CPU count: 1 } ]",
            OLD,
            THREE,
            "instance_group [ { kind: KIND_CPU count: 3 } ]",
        ),
        ("instance_group: <kind: KIND_CPU>", OLD, THREE, "instance_group: < count: 3, kind: KIND_CPU>"),
        (
            "instance_group [\n\t{ # one\n\t\tkind: KIND_CPU\n\t}\n]",
            OLD,
            THREE,
            "instance_group [\n\t{ # one\n\t\tcount: 3\n\t\tkind: KIND_CPU\n\t}\n]",
        ),
        ("", OLD, EAGER, "dynamic_batching {}\n"),
        ("", OLD, replace(OLD, max_queue_delay_us=5), f"dynamic_batching {{ {DELAY}: 5 }}\n"),
        ("dynamic_batching {\n}", EAGER, replace(OLD, max_queue_delay_us=5), f"dynamic_batching {{\n  {DELAY}: 5\n}}"),
        (
            f"dynamic_batching {{\n  preferred_batch_size: [ 2, 4 ]\n  {DELAY}: 9\n}}",
            WAITING,
            EAGER,
            f"dynamic_batching {{\n  {DELAY}: 0\n}}",
        ),
        (
            f"dynamic_batching {{ preferred_batch_size: 2, preferred_batch_size: 4, {DELAY}: 9 }}",
            WAITING,
            EAGER,
            f"dynamic_batching {{ {DELAY}: 0 }}",
        ),
        (
            f"dynamic_batching {{\n  preferred_batch_size: [2, # why\n    4]\n  {DELAY}: 9 }}",
            WAITING,
            EAGER,
            f"dynamic_batching {{\n  # why\n  {DELAY}: 0 }}",
        ),
    ],
)
def test_config(before, old, new, after, tmp_path):
    (tmp_path / "config.pbtxt").write_text(before)
    edited = ModelFiles.read(tmp_path).edited(old, new, counts_in_group=True)
    assert edited == {"config.pbtxt": after, "trimaran.yaml": ""}
    parse_config(after, "config.pbtxt", [])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "threads: 2\n"),
        ("# nothing yet", "# nothing yet\nthreads: 2\n"),
        ("threads:\xa0 '8'  # why\npinned: true\n", "threads:\xa0 2  # why\npinned: true\n"),
        ("threads:\npinned: true\n", "threads: 2\npinned: true\n"),
        ("  queue:\n    max_requests: 5", "  queue:\n    max_requests: 5\n  threads: 2\n"),
        ("---\npinned: true\n# why\n...\n", "---\npinned: true\n# why\nthreads: 2\n...\n"),
        ("pinned: true\n---\n", "pinned: true\nthreads: 2\n---\n"),
        ("{pinned: true}", "{threads: 2, pinned: true}"),
    ],
)
def test_settings(before, after):
    assert edits.set_key(before, "threads", 2) == after
    assert parse_settings(after, "trimaran.yaml")[0].threads == 2


def test_a_trial_runs_without_autoscaling():
    text = edits.without_keys("scaling:\n  max_instances: 4\nthreads: 2\n", {"scaling"})
    settings, _ = parse_settings(text, "trimaran.yaml")
    assert (settings.scaling, settings.threads) == (None, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_writing_keeps_encoding_links_and_permissions(encoding, tmp_path):
    real = tmp_path / "shared.pbtxt"
    real.write_bytes("# café\r\nmax_batch_size: 4\r\n".encode(encoding))
    real.chmod(0o640)
    (tmp_path / "config.pbtxt").symlink_to(real)
    files = ModelFiles.read(tmp_path)
    edited = files.edited(OLD, Settings(8, 2), counts_in_group=False)
    assert f"--- /dev/null\n+++ {tmp_path.name}/trimaran.yaml\n@@ -0,0 +1 @@\n+instances: 2\n" in files.diff(edited)

    files.write(edited)
    assert real.read_bytes() == "# café\r\nmax_batch_size: 8\r\n".encode(encoding)
    assert real.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.pbtxt", "shared.pbtxt", "trimaran.yaml"]


def test_an_edit_made_meanwhile_is_not_overwritten(tmp_path):
    files = ModelFiles.read(tmp_path)
    (tmp_path / "config.pbtxt").write_text("# new")
    with pytest.raises(ServingError, match="changed meanwhile"):
        files.write(files.edited(OLD, THREE, counts_in_group=True))
    assert (tmp_path / "config.pbtxt").read_text() == "# new"
