"""Batching, sequences and rate limits. Gates fix the order of arrival, and models report the batches they ran."""

from tests.differential.harness.answers import Success
from tests.differential.harness.gates import GATE, OPEN_GATE, Race, behind, queued
from tests.differential.harness.grpc_calls import GRPC, stream
from tests.differential.harness.http_calls import HTTP
from tests.differential.harness.observations import counted
from tests.differential.harness.steps import TIMEOUT_S, any_order, table
from tests.differential.harness.tensors import int32
from tests.differential.setups import RESTRICTED, SCHEDULING

EXPIRED = "Request timeout expired"
SHORT_US = 200_000
LONGER_S = 0.5
NO_START = "must specify the START flag on the first request of the sequence"
NO_ID = "must specify a non-zero or non-empty correlation ID"


def requester(api, model):
    """Returns a maker of requests, each known to the model by its label, and a way to queue them behind request 0."""

    def request(label, *more, rows=1, width=1, **parameters):
        return api.infer(model, int32([[label] * width] * rows), *more, parameters=parameters)

    def blocked(*calls, **options):
        return behind(model, request(0, **GATE), *calls, **options)

    return request, blocked


def ran(call, record):
    return call.gives(RAN=[record])


@table(SCHEDULING, HTTP)
def dynamic_batching(api):
    plain, behind_plain = requester(api, "unbatched")
    eager, behind_eager = requester(api, "eager")
    ragged, behind_ragged = requester(api, "ragged")
    patient, _ = requester(api, "patient")
    delayed, _ = requester(api, "delayed")
    offset = int32([[1]], "OFFSET")
    return {
        "is off by default": behind_plain(plain(1), ran(plain(2), "0 | 1 | 2")),
        "takes all that waits": behind_eager(eager(1), eager(2), ran(eager(3), "0 | 1 2 3")),
        "up to the largest batch": behind_eager(*map(eager, range(1, 6)), ran(eager(6), "0 | 1 2 3 4 | 5 6")),
        "counts rows": behind_eager(eager(1, rows=3), eager(2, rows=2), ran(eager(3, rows=2), "0 | 1 | 2 3")),
        "keeps shapes apart": behind_eager(eager(1), eager(2), ran(eager(3, width=2), "0 | 1 2 | 3")),
        "looks past an odd shape": behind_eager(
            eager(1).differs("an odd shape ends Triton's batch", Success({"RAN": ["0 | 1 3"]})),
            eager(2, width=2).differs("an odd shape ends Triton's batch", Success({"RAN": ["0 | 1 3 | 2"]})),
            eager(3).differs("an odd shape ends Triton's batch", Success({"RAN": ["0 | 1 3"]})),
        ),
        "keeps optional inputs apart": behind_eager(eager(1), eager(2, offset), ran(eager(3, offset), "0 | 1 | 2 3")),
        "joins ragged shapes": behind_ragged(ragged(1), ran(ragged(2, width=3), "0 | 1 2")),
        "waits for the preferred size": queued("patient", patient(0), patient(1), ran(patient(2), "0 1 2")),
        "sends a preferred size at once": ran(patient(0, rows=3), "0"),
        "sends the largest size at once": ran(patient(0, rows=4), "0"),
        "passes a preferred size for the largest": queued(
            "patient",
            patient(0, rows=2),
            patient(1, rows=2).ours_only("Triton holds this request for the whole delay", Success({"RAN": ["0 1"]})),
        ),
        "sends a lone request after the delay": ran(delayed(0), "0"),
        "counts each batch": counted(api, "eager", behind_eager(eager(1), eager(2, rows=2))).holds(
            {"success": 3, "rows": 4, "executions": 2, "batches of 3": 1}
        ),
    }


@table(SCHEDULING, HTTP, GRPC)
def priorities(api):
    ranked, blocked = requester(api, "ranked")
    return {
        "lowest number first, across levels": blocked(
            ran(ranked(1, priority=3), "0 | 3 4 | 2 1"), ranked(2), ranked(3, priority=1), ranked(4, priority=1)
        ),
        "zero and out of range mean the default": blocked(
            ranked(1, priority=3),
            ranked(2, priority=9),
            ranked(3, priority=0),
            ran(ranked(4, priority=3), "0 | 2 3 | 1 4"),
        ),
    }


@table(SCHEDULING, HTTP, GRPC, edges=True)
def queue_policies(api):
    policed, blocked = requester(api, "policed")
    full = policed(3).refused("Exceeds maximum queue size", status="UNAVAILABLE")
    return {
        "a full queue": counted(api, "policed", blocked(policed(1), ran(policed(2), "0 | 1 | 2"), full)).holds(
            {"success": 3, "executions": 3}
        ),
        "a limit holds for one level": blocked(policed(1), policed(2), ran(policed(4, priority=4), "0 | 1 | 2 | 4")),
        "a timeout": counted(
            api, "policed", blocked(policed(1, priority=2).refused(EXPIRED, status="UNAVAILABLE"), hold_s=LONGER_S)
        ).holds({"success": 1, "fail": 1, "REJECTED": 1}),
        "a request's own timeout, where allowed": blocked(
            policed(1, priority=3, timeout=SHORT_US).refused(EXPIRED),
            ran(policed(2, priority=4, timeout=SHORT_US), "0 | 2"),
            hold_s=LONGER_S,
        ),
        "DELAY moves the expired back": blocked(
            ran(policed(1, priority=5, timeout=SHORT_US), "0 | 2 | 1"), policed(2, priority=5), hold_s=LONGER_S
        ),
    }


@table(SCHEDULING, edges=True)
def deadlines():
    policed, blocked = requester(GRPC, "policed")
    late = policed(1).with_options(deadline_s=0.5).refused("", status="DEADLINE_EXCEEDED")
    return {
        "drop a queued request": counted(
            GRPC, "policed", blocked(late, ran(policed(2), "0 | 2"), hold_s=2 * LONGER_S)
        ).holds({"success": 2, "CANCELED": 1}),
    }


def race(model, timeout_s, **options):
    request, _ = requester(HTTP, model)
    return Race(timeout_s, inner=(request(0, **GATE), request(0, **OPEN_GATE)), **options)


@table(RESTRICTED)
def rate_limiter():
    return {
        "holds an instance back": race("rationed", LONGER_S, both_run=False).holds({"overtakes": False}),
        "runs as many as the resource allows": race("supplied", TIMEOUT_S).holds({"overtakes": True}),
        "is in the config": HTTP.config("rationed"),
    }


@table(SCHEDULING)
def response_order():
    return {
        "is free by default": race("unordered", TIMEOUT_S).holds({"overtakes": True}),
        "is kept on request": race("ordered", LONGER_S).holds({"overtakes": False}),
    }


def sequencer(api, model):
    def send(sequence, number, *flags, **parameters):
        parameters |= {"sequence_id": sequence} | {f"sequence_{flag}": True for flag in flags}
        call = api.infer(model, int32([[number]]), parameters=parameters)
        return any_order(call) if model == "session" else call

    return send


def summed(call, total, seen):
    return call.gives(SUM=[total], SEEN=[seen])


@table(SCHEDULING, HTTP, GRPC)
def sequences(api):
    def three_steps(model, sequence):
        send = sequencer(api, model)
        return [
            summed(send(sequence, 1, "start"), 1, f"{sequence}:start"),
            summed(send(sequence, 2), 3, f"{sequence}"),
            summed(send(sequence, 3, "end"), 6, f"{sequence}:end"),
        ]

    direct, oldest, stateful = (sequencer(api, model) for model in ("direct", "oldest", "stateful"))
    stateless = "Triton 2.51 never updates the state of a Python model"
    return {
        "the server keeps each one's state": [
            stateful(1, 1, "start").gives(SUM=[1]),
            stateful(2, 10, "start").gives(SUM=[10]),
            stateful(1, 2, "end").differs(stateless, Success({"SUM": [3]})),
            stateful(2, 20, "end").differs(stateless, Success({"SUM": [30]})),
            stateful(1, 5, "start", "end").gives(SUM=[5]),
        ],
        "direct": three_steps("direct", 7),
        "oldest": three_steps("oldest", 2**63 - 1),
        "a string id": three_steps("named", "séance"),
        "a string id as a control input": sequencer(api, "told_its_name")("é", 1, "start", "end").differs(
            "Triton 2.51 refuses the control input that it made", Success({"SUM": [1], "SEEN": ["é:start:end"]})
        ),
        "in an ensemble": three_steps("session", 7),
        "one request long": summed(direct(1, 5, "start", "end"), 5, "1:start:end"),
        "direct fills the rows below": [
            direct(1, 1, "start"),
            summed(direct(2, 10, "start"), 10, "idle | 2:start"),
            summed(direct(1, 1, "end"), 2, "1:end"),
            summed(direct(2, 10, "end"), 20, "idle | 2:end"),
        ],
        "direct batches by slot": [
            direct(1, 1, "start"),
            direct(2, 10, "start"),
            behind(
                "direct", direct(1, 1, **GATE), direct(2, 10, "end"), summed(direct(1, 1, "end"), 3, "1:end | 2:end")
            ),
        ],
        "oldest needs no filler": [
            oldest(1, 1, "start"),
            summed(oldest(2, 10, "start", "end"), 10, "2:start:end"),
            oldest(1, 1, "end"),
        ],
        "oldest never batches a sequence with itself": behind(
            "oldest",
            oldest(1, 1, "start", **GATE),
            summed(oldest(1, 1), 2, "1"),
            summed(oldest(1, 1, "end"), 3, "1:end"),
        ),
    }


@table(SCHEDULING, HTTP, GRPC, edges=True)
def sequence_edges(api):
    direct, named, forgetful = (sequencer(api, model) for model in ("direct", "named", "forgetful"))
    start = {"sequence_id": 1, "sequence_start": True}
    return {
        "no id": api.infer("direct", int32([[1]])).refused(NO_ID),
        "id zero": direct(0, 1, "start").refused(NO_ID),
        "an empty id": named("", 1, "start").refused(NO_ID),
        "no start": direct(9, 1).refused(f"inference request for sequence 9 to model 'direct' {NO_START}"),
        "no start, under oldest": sequencer(api, "oldest")(9, 1, "end").refused(NO_START),
        "no start, in an ensemble": sequencer(api, "session")(9, 1).refused(NO_START),
        "after the end": [direct(1, 1, "start", "end"), direct(1, 1).refused(NO_START)],
        "two rows": api.infer("direct", int32([[1], [2]]), parameters=start).refused("must specify batch-size 1"),
        "a second start": [direct(1, 5, "start"), summed(direct(1, 1, "start"), 1, "1:start"), direct(1, 1, "end")],
        "a refusal harms no sequence": [
            direct(1, 1, "start"),
            direct(2, 1).refused(NO_START),
            summed(direct(1, 1, "end"), 2, "1:end"),
        ],
        "the backlog waits for a slot, in order": [
            named("a", 1, "start"),
            queued(
                "named",
                named("b", 10, "start"),
                named("c", 100, "start", "end"),
                summed(named("b", 10, "end"), 20, "b:end"),
                summed(named("a", 1, "end"), 2, "a:end"),
            ),
        ],
        "an idle sequence loses its slot": [
            forgetful(1, 1, "start"),
            summed(forgetful(2, 5, "start", "end"), 5, "2:start:end"),
            forgetful(1, 1).refused(NO_START),
        ],
    }


@table(SCHEDULING)
def streamed_sequences():
    send = sequencer(GRPC, "named")
    calls = [send("s", 1, "start"), *(send("s", 1) for _ in range(18)), send("s", 1, "end")]
    seen = ["s:start", *["s"] * 18, "s:end"]
    return {"keep their order": stream(*calls).gives(SUM=list(range(1, 21)), SEEN=seen)}
