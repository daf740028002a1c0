import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from trimaran.control.revision import SERVING, Revision
from trimaran.control.state import Unavailable
from trimaran.control.storage.state_file import StateFile


def saved(path, models):
    file = StateFile(path)
    state = file.restore()
    for model in models:
        state.add(Revision(state.new_id(), model, 1, SERVING, "", "", b""))
    file.save(state, state.revisions.values(), all_fields=True)
    return file, state


def test_the_next_control_gets_what_was_added_edited_and_removed(tmp_path):
    file, state = saved(tmp_path / "state", "abcdefghijkl")
    (edited,), (removed,) = state.of("a"), state.of("b")
    state.note_death(edited, "w1", "exited")
    state.remove(removed)
    state.totals["a"], state.unavailable["b"] = 0, Unavailable("unloaded", [1])
    file.save(state, [edited, removed], all_fields=True)

    found = StateFile(tmp_path / "state").restore()
    assert (found.epoch, found.last_id, "".join(found.models())) == (2, 12, "acdefghijkl")
    assert (found.of("a")[0].last_death, found.totals, found.unavailable) == ("exited", state.totals, state.unavailable)


def test_what_could_not_be_written_is_written_with_the_next_change(tmp_path, caplog):
    file, state = saved(tmp_path / "not-yet" / "state", "a")
    file.save(state, [], all_fields=False)
    assert caplog.text.count("cannot save the state") == 1
    (tmp_path / "not-yet").mkdir()
    file.save(state, [], all_fields=False)
    assert list(StateFile(tmp_path / "not-yet" / "state").restore().models()) == ["a"]


@pytest.mark.parametrize("damage", ["no database", "another shape"])
def test_a_state_that_cannot_be_read_gives_a_fresh_one_whose_numbers_are_new(tmp_path, caplog, damage):
    _, before = saved(path := tmp_path / "state", "ab")
    if damage == "no database":
        path.write_bytes(b"\xff" * 5000)
    else:
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE state SET value = x'01' WHERE key = 1")
    _, state = saved(path, "c")
    assert "cannot be read" in caplog.text
    assert (state.epoch > before.epoch, min(state.revisions) > before.last_id) == (True, True)
    assert list(StateFile(path).restore().models()) == ["c"]


def test_the_file_of_the_last_release_opens_whole(tmp_path):
    """dff990e wrote it, and it is never edited."""
    file = shutil.copy(Path(__file__).with_name("released_control.state"), tmp_path)
    state = StateFile(Path(file)).restore()
    revision, instance = state.workers["w7"]
    assert (revision.model, revision.version, revision.instances) == ("m", 3, [instance])
    assert (instance.spec.device, instance.failed_devices) == (("n", 1), (("o", 0),))
    assert (instance.is_proposed, instance.has_been_ready, instance.may_recover) == (False, True, True)
    assert state.unavailable == {"gone": Unavailable("unloaded", [1])}
