"""A sequence stays its tenant's wherever it goes."""

from tests.scheduler.sequences.stateful import NO_START, seen


def test_another_tenant_cannot_end_a_sequence_through_a_newer_revision(server):
    (old,) = server.serve()
    server.step(1, flags="start", tenant="acme")
    old.finish()
    (new,) = server.serve()
    assert "another tenant's" in server.step(1, flags="start", tenant="rival").error
    assert NO_START in server.step(1, flags="end", tenant="rival").error
    server.step(1, tenant="acme")
    assert (seen(old), seen(new)) == (["1"], [])


def test_a_sequence_keeps_its_tenant_when_it_moves_between_schedulers(server):
    (worker,) = server.serve()
    server.step(1, flags="start", tenant="acme")
    worker.finish()
    batcher, [worker_id] = worker.pool._batcher, worker.pool._batcher._strategies
    packed = batcher.pack(worker_id)
    batcher.set_open(worker_id, True)
    batcher.resume(worker_id, packed)
    assert batcher.is_open(1)
    assert NO_START in server.step(1, tenant="rival").error
