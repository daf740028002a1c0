"""How many gateways `trimaran serve` runs when no flag says, and whether the scheduler has a process of its own."""

from collections.abc import Mapping

from msgspec.structs import replace

from trimaran.cli.flags.values import integer
from trimaran.host.cpus import usable_cpus
from trimaran.model.errors import invalid
from trimaran.model.options import LimitOptions, ServerOptions

CPUS_VARIABLE = "TRIMARAN_SERVE_CPUS"

_MAX_CPUS_TO_SHARE = 3  # with so few, a second process costs a wake-up and takes the workers' core
_CPUS_PER_GATEWAY = 3  # the others are for the scheduler and the workers
_MEMORY_PER_GATEWAY_BYTES = 2 * 1024**3  # it idles at 60 MiB, and its arena may take 256 MiB
_MAX_GATEWAYS = 8  # more would only wait for the one scheduler


def cpus_to_plan_for(environment: Mapping[str, str]) -> int:
    """Raises ServingError."""
    if not (text := environment.get(CPUS_VARIABLE)):
        return usable_cpus()
    try:
        return int(integer("COUNT", 1).parse(text))
    except ValueError as error:
        raise invalid(f"{CPUS_VARIABLE}: {error}") from None


def gateways_for(cpus: int, memory_bytes: int) -> int:
    return max(1, min(cpus // _CPUS_PER_GATEWAY, memory_bytes // _MEMORY_PER_GATEWAY_BYTES, _MAX_GATEWAYS))


def plan_processes(options: ServerOptions, cpus: int, memory_bytes: int) -> tuple[ServerOptions, str]:
    """The options with both counts filled in, and a remark for the log, which may be empty.

    Gateways that the user did not ask for must together behave as one does.
    """
    shares = cpus <= _MAX_CPUS_TO_SHARE and options.gateways is None and options.schedulers is None
    options = replace(options, scheduler_in_gateway=shares, schedulers=options.schedulers or 1)
    if options.gateways is not None:
        return options, ""
    gateways = gateways_for(cpus, memory_bytes)
    if gateways == 1:
        return replace(options, gateways=1), ""
    if reason := _what_each_gateway_keeps(options):
        remark = f"running one gateway, since each would have its own {reason}; --gateways={gateways} overrides this"
        return replace(options, gateways=1), remark
    limits = replace(options.limits, max_connections=options.limits.max_connections // gateways)
    options = replace(options, gateways=gateways, limits=limits, gateways_share_receive_limit=True)
    return options, f"running {gateways} gateways on {cpus} CPUs; --gateways sets their number"


def _what_each_gateway_keeps(options: ServerOptions) -> str:
    """The first feature in use whose state is one process's. Rates and trace counts can be set at run time."""
    access, trace = options.access, options.trace_settings
    features = {
        "rate limits and audit": access.api_keys_file or access.takes_jwts or access.audit_log_file,
        "trace file": "trace_file" in trace,
        "trace count": trace.get("trace_mode") == ["opentelemetry"],
        "--request-memory-limit": options.request_memory_bytes,
        "--max-connections": options.limits.max_connections < LimitOptions().max_connections,  # too few to split evenly
        "requests that wait for a load": options.load_on_demand,
        "CUDA context for clients' shared memory": options.allow_client_shm,
        "SageMaker loads in progress": options.sagemaker_repository,
    }
    return next((name for name, is_on in features.items() if is_on), "")
