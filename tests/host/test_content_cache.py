import os
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from trimaran.host.content_cache import ContentCache


@pytest.fixture
def cache(tmp_path):
    return ContentCache(tmp_path / "cache", 350)


@pytest.fixture
def was_cached(cache, tmp_path):
    """Fetches a key, whose content is that key repeated, and says whether it needed no download."""
    numbers = count()

    def fetch(key, size_bytes=100, source=cache):
        target, downloads = tmp_path / str(next(numbers)), []
        source.fetch(key, target, lambda file: downloads.append(file.write(key.encode() * size_bytes)))
        assert target.read_text() == key * size_bytes
        target.write_text("a model may write to its own copy")
        return not downloads

    return fetch


def held_bytes(cache):
    return sum(path.stat().st_size for path in cache.folder.rglob("*") if path.is_file())


def test_the_least_recently_used_file_makes_room(cache, was_cached):
    for key in "abc":
        assert not was_cached(key)
        for entry in (cache.folder / "files").iterdir():  # a file system's clock is coarse
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert was_cached("a")
    assert not was_cached("d")
    assert held_bytes(cache) == 300
    assert [was_cached(key) for key in "acdb"] == [True, True, True, False]


def test_a_file_beyond_the_bound_is_delivered_and_displaces_nothing(was_cached):
    assert [was_cached("a"), was_cached("b", 351), was_cached("b", 351), was_cached("a")] == [False, False, False, True]


def test_a_later_process_finds_the_files_and_keeps_its_own_bound(cache, was_cached):
    was_cached("a"), was_cached("b")
    later = ContentCache(cache.folder, 150)
    assert was_cached("a", source=later)
    was_cached("c", source=later)
    assert held_bytes(cache) == 100


def test_a_failed_download_is_not_kept(cache, was_cached, tmp_path):
    def fail(file):
        file.write(b"half")
        raise ConnectionError

    with pytest.raises(ConnectionError):
        cache.fetch("a", tmp_path / "target", fail)
    assert not was_cached("a")


def test_abandoned_scratch_is_removed_and_scratch_in_use_is_not(cache):
    with cache.scratch() as in_use:
        (abandoned := in_use.with_name("abandoned")).mkdir()
        with ContentCache(cache.folder, 0).scratch():
            assert (in_use.exists(), abandoned.exists()) == (True, False)
    assert not in_use.exists()


def test_many_threads_get_whole_files_within_the_bound(cache, was_cached):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(was_cached, "abacadaeafag" * 10))
    assert 0 < held_bytes(cache) <= 350
