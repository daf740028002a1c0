"""`execution_timeout_ms`: an instance whose batch outlasts it is dropped. The worker's own timer ends its process."""

from collections.abc import Mapping

from trimaran.host.alarms import Alarms
from trimaran.model.errors import Code, Failure
from trimaran.scheduler.batching.interface import NEVER
from trimaran.scheduler.pool.instance import Instance


class Watchdog:
    """One alarm serves all instances, and is not moved for each batch: when it rings, it finds the next that is due."""

    def __init__(self, timeout_ms: float, instances: Mapping[str, Instance], alarms: Alarms) -> None:
        self._timeout_ms = timeout_ms
        self._timeout_ns = int(timeout_ms * 1e6)
        self._instances = instances
        self._alarms = alarms
        self._alarm_ns = NEVER

    def batch_started(self, now_ns: int) -> None:
        if now_ns + self._timeout_ns < self._alarm_ns:
            self._alarm_ns = now_ns + self._timeout_ns
            self._alarms.call_at(self._alarm_ns, self._on_alarm)

    def timeout_failure(self, instance: Instance, now_ns: int) -> Failure | None:
        """None unless it is overdue."""
        if instance.batch is None or now_ns < instance.batch_started_ns + self._timeout_ns:
            return None
        return Failure(
            Code.DEADLINE_EXCEEDED,
            f"model instance '{instance.spec.name}' ran for longer than {self._timeout_ms:g} ms and is being replaced; "
            "the server's log shows where it was; if the work needs longer, raise execution_timeout_ms",
        )

    def _on_alarm(self) -> None:
        now_ns, self._alarm_ns = self._alarm_ns, NEVER
        for instance in list(self._instances.values()):
            if self.timeout_failure(instance, now_ns):
                instance.worker.drop()
            elif instance.batch is not None:
                self.batch_started(instance.batch_started_ns)
