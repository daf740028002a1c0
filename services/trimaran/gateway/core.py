"""What every protocol shares: the catalog's contents, and the way in for a request."""

import json
from time import monotonic_ns

from trimaran.gateway.access.guard import Guard
from trimaran.gateway.access.redaction import Redactor
from trimaran.gateway.limits import Budget
from trimaran.gateway.models import Model, Models
from trimaran.gateway.on_demand import OnDemand
from trimaran.gateway.origin import ClientCall
from trimaran.gateway.scheduler_link import SchedulerLink
from trimaran.gateway.shared_memory import Regions
from trimaran.gateway.tracing import Tracer
from trimaran.gateway.traffic import ModelCall, Traffic
from trimaran.model.errors import unavailable
from trimaran.model.options import ServerOptions
from trimaran.model.request import Request
from trimaran.telemetry.logs import Logs
from trimaran.wire.control_client import ControlClient
from trimaran.wire.proto.control_pb2 import Catalog, Revision


class Gateway:
    def __init__(self, options: ServerOptions, logs: Logs) -> None:
        self.options = options
        self.logs = logs
        self.guard = Guard(options)
        self.limits = options.limits
        self.budget = Budget(options.limits.max_receiving_bytes)
        self.models = Models()
        self.regions = Regions(options.allow_client_shm)
        self.scheduler = SchedulerLink(options)
        self.arena = self.scheduler.arena
        self.metrics = self.scheduler.metrics
        self.control = ControlClient(options.control_address, self.scheduler.credentials)
        self.redact = Redactor(options, self.scheduler.credentials.secret).redact
        self.on_demand = OnDemand(self.models, self.control) if options.load_on_demand else None
        self.is_stopping = False
        self.tracer = Tracer(options, self.scheduler)
        self._is_observed = self.tracer.is_on or options.access_log
        self._traffic = Traffic(self.models, self.scheduler)

    def apply(self, catalog: Catalog) -> None:
        self.scheduler.apply(catalog)
        self.models.apply(catalog)
        self.metrics.follow(model.name for model in self.models.all)
        self.regions.apply(catalog.regions)
        self.logs.apply(json.loads(catalog.log_settings_json or "{}"))
        self.tracer.apply(catalog)
        self._is_observed = self.tracer.is_on or self.options.access_log
        if self.on_demand:
            self.on_demand.catalog_applied()

    def submit(self, model: Model, request: Request, call: ClientCall, began_ns: int = 0) -> int:
        """Validate a request and send it on. See `SchedulerLink.submit`. `began_ns` is when its parsing began."""
        check(model, request)
        return self.submit_checked(model, request, call, began_ns)

    def still_serving(self, model: Model, version: str, request: Request) -> Model:
        """For a request that was checked aside: its model, or whatever has replaced that meanwhile."""
        if model.revision_id not in self.models.by_revision or model.revision.phase == Revision.PHASE_DRAINING:
            check(model := self.models.find(model.name, version), request)
        return model

    def submit_checked(self, model: Model, request: Request, call: ClientCall, began_ns: int = 0) -> int:
        """The same, for a request that has passed the model's signature."""
        if self.is_stopping and not self.options.part and self._starts_sequence(model, request):
            raise unavailable("Server is stopping, and starts no new sequence; send it to another server")
        request.revision = model.revision_id
        if self.guard.is_on:
            request.tenant = call.origin.caller.tenant
        if self._is_observed:
            number = self.tracer.submit(model, request, call, self._send, began_ns)
            if visit := call.origin.visit:
                visit.note(model.name, request)
        elif model.is_split and request.any_version:  # `_send` written out, which saves each request a call
            number = self._traffic.submit(model, request, call)
        else:
            number = self.scheduler.submit(request, call)
        self.metrics.open[number] = (model.name, began_ns or monotonic_ns())
        return number

    def _send(self, model: Model, request: Request, call: ModelCall) -> int:
        if model.is_split and request.any_version:
            return self._traffic.submit(model, request, call)
        return self.scheduler.submit(request, call)

    def _starts_sequence(self, model: Model, request: Request) -> bool:
        return request.sequence_start or (model.name in self.scheduler.iterative_models and not request.sequence_id)


def check(model: Model, request: Request) -> None:
    """Raises ServingError. It is safe to run aside."""
    if len(request.outputs) > 1:
        request.outputs = list(dict.fromkeys(request.outputs))
    model.signature.check(request)
