import os
import random
import tracemalloc

from trimaran.scheduler.cache.store import ENTRY_OVERHEAD_BYTES, LocalStore

ENTRY = bytes(100)
COST_BYTES = len(ENTRY) + ENTRY_OVERHEAD_BYTES


def get(store, key):
    found = []
    store.get(key, found.append)
    (entry,) = found
    return entry


def test_the_least_recently_used_entry_goes_first():
    store = LocalStore(3 * COST_BYTES)
    for key in (b"a", b"b", b"c"):
        store.put(key, ENTRY)
    get(store, b"a")
    store.put(b"d", ENTRY)
    assert [key for key in (b"a", b"b", b"c", b"d") if get(store, key)] == [b"a", b"c", b"d"]
    assert (len(store), store.evictions) == (3, 1)


def test_an_entry_larger_than_the_store_evicts_nothing():
    store = LocalStore(COST_BYTES)
    store.put(b"fits", ENTRY)
    store.put(b"too large", ENTRY + b"!")
    assert (get(store, b"fits"), get(store, b"too large")) == (ENTRY, None)


def test_the_size_is_always_that_of_the_entries_and_within_the_bound():
    chance, store = random.Random(1), LocalStore(5000)
    keys = [bytes([number]) for number in range(20)]
    for _ in range(500):
        key, entry = chance.choice(keys), chance.randbytes(chance.randrange(1, 2000))
        store.put(key, entry)
        assert get(store, key) == entry
        held = filter(None, (get(store, each) for each in keys))
        assert store.size_bytes == sum(len(each) + ENTRY_OVERHEAD_BYTES for each in held) <= 5000


def test_tiny_entries_take_about_the_memory_that_they_are_charged():
    store = LocalStore(1_000_000)
    tracemalloc.start()
    try:
        for _ in range(20_000):
            store.put(os.urandom(32), os.urandom(20))
        used_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.7 < used_bytes / store.capacity_bytes < 1.1
