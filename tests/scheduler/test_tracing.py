from time import monotonic_ns

from trimaran.model.errors import CANCELLED
from trimaran.model.request import Request, Response
from trimaran.model.trace import TraceContext
from trimaran.scheduler.job import Job
from trimaran.scheduler.tracing import MAX_CALLS, MAX_DEPTH, record
from trimaran.telemetry.tracing.spans import walk


class Caller:
    def __init__(self):
        self.responses = []

    def deliver(self, job, response):
        self.responses.append(response)


def accepted(model, parent=None):
    job = Job(
        [Request([], [], trace=None if parent else TraceContext("t", "s"))], caller := Caller(), [0], monotonic_ns()
    )
    if parent:
        parent.adopt(job)
    record(job, model, 1)
    return job, caller


def end(job, caller):
    job.submitter.deliver(job, Response(0, []))
    return caller.responses[-1].span


def test_only_the_final_response_of_the_outermost_job_has_spans():
    job, caller = accepted("outer")
    job.submitter.deliver(job, Response(0, [], final=False))
    assert end(*accepted("inner", job)) is None
    assert [span.attributes["model_name"] for span, _ in walk(end(job, caller))] == ["outer", "inner"]
    assert caller.responses[0].span is None


def test_a_call_that_outlives_its_caller_ends_with_it_and_is_still_answered():
    outer = accepted("outer")
    inner, inner_caller = accepted("inner", outer[0])
    span = end(*outer)
    inner.refuse(CANCELLED)
    assert [(child.end_ns, "had not ended" in child.error) for child in span.children] == [(span.end_ns, True)]
    assert [response.failure for response in inner_caller.responses] == [CANCELLED]


def test_endless_calls_make_a_bounded_trace():
    outer = accepted("outer")
    for _ in range(MAX_CALLS + 7):
        assert end(*accepted("inner", outer[0])) is None
    span = end(*outer)
    assert (len(span.children), span.attributes["untraced_calls"]) == (MAX_CALLS, 7)


def test_endless_recursion_makes_a_bounded_trace():
    jobs = [accepted("outer")]
    for _ in range(2 * MAX_DEPTH):
        jobs.append(accepted("inner", jobs[-1][0]))
    assert len(list(walk(end(*jobs[0])))) == 1 + MAX_DEPTH
