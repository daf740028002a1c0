"""Configs of stateful models, and a simulation that sends them sequences."""

from tests.scheduler.simulation import Simulation

NO_START = "must specify the START flag on the first request of the sequence"
IDLE_MS = 500
STATE = 'state { input_name: "IN" output_name: "OUT" data_type: TYPE_INT32 dims: -1 %s }'
HELD_STATE, STATE_IN_PLACE = STATE % "", STATE % "use_same_buffer_for_input_output: true"
ITERATIVE = "iterative_sequence: true"


def config(*more, rows=2, id_type="UINT64", idle_ms=IDLE_MS):
    controls = {
        "START": "kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1]",
        "END": "kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 1]",
        "READY": "kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true]",
        "ID": f"kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_{id_type}",
    }
    inputs = " ".join(f'control_input {{ name: "{name}" control {{ {kind} }} }}' for name, kind in controls.items())
    idle = f"max_sequence_idle_microseconds: {idle_ms * 1000}"
    return f"max_batch_size: {rows} sequence_batching {{ {idle} {inputs} {' '.join(more)} }}"


class Sequences(Simulation):
    def serve(self, *more, instances=1, version=1, settings="{}", **options):
        return self.load("model", config(*more, **options), *[""] * instances, version=version, settings=settings)

    def step(self, sequence_id, x=0, flags="", model="model", **options):
        start, end = "start" in flags, "end" in flags
        return self.send(model, x, sequence_id=sequence_id, sequence_start=start, sequence_end=end, **options)

    def open(self, worker, *sequence_ids):
        """Start each, and let its first request finish."""
        for sequence_id in sequence_ids:
            call = self.step(sequence_id, flags="start")
            worker.finish()
            assert call.result == {"Y": 0}

    @property
    def open_sequences(self):
        return sum(served.open_sequences for served in self.router.revisions.values())


def seen(worker):
    """The control inputs of its batch, as in ["idle", "7 start"]."""
    return [
        " ".join([str(inputs["ID"]), *(flag.lower() for flag in ("START", "END") if inputs[flag])])
        if inputs["READY"]
        else "idle"
        for inputs in worker.inputs
    ]
