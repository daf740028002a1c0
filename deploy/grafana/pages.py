"""The three dashboards. Each row is a heading and the panels that share its width."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.layout import Panel, any_of, figure, graph, one_of, page
from deploy.grafana.queries import MODEL, POOL, RELEASE, Scope

FOLDER = Path(__file__).parents[1] / "helm/trimaran/files/dashboards"

_REQUESTS = "trimaran_gateway_requests_total"
_AT_GATEWAY = "trimaran_gateway_duration_seconds"
_AT_SCHEDULER = "trimaran_request_duration_seconds"
_PHASES = "trimaran_phase_duration_seconds"
_PENDING = "nv_inference_pending_request_count"
_FAILED = 'code!~"OK|CANCELLED"'
_PROCESS, _PROCESS_LEGEND = "part, instance, replica", "{{part}} {{instance}} #{{replica}}"
_GPU, _GPU_LEGEND = "pod, gpu_uuid", "{{pod}} {{gpu_uuid}}"


def files() -> dict[str, str]:
    encode = JSONEncoder(sort_keys=True, indent=1).encode
    boards = {"overview.json": _overview(), "model.json": _model(), "pools.json": _pools()}
    return {name: encode(board) + "\n" for name, board in boards.items()}


def _overview() -> Dashboard:
    ready = RELEASE.most("trimaran_model_ready", "namespace, release, model")
    looping = RELEASE.most("trimaran_model_crash_looping", "namespace, release, model")
    failed_share = f"{RELEASE.where(_FAILED).rate(_REQUESTS)} / {RELEASE.rate(_REQUESTS)}"
    rows = {
        "Now": [
            figure("Requests", "reqps", "That gateways passed on.", RELEASE.rate(_REQUESTS)),
            figure("Failed", "percentunit", "Cancelled requests are no failures.", failed_share, red_from=0.01),
            figure("p99", "s", "Of all successes, at the gateway.", RELEASE.quantile(0.99, _AT_GATEWAY)),
            figure("Queued", "none", "Requests that wait for an instance.", RELEASE.total(_PENDING)),
            figure("Models not ready", "none", "Loading, failed or unhealthy.", f"sum(1 - {ready})", red_from=1),
            figure("Crash loops", "none", "Models whose instances keep dying.", f"sum({looping})", red_from=1),
        ],
        "Traffic": [
            graph("Requests", "reqps", "By model.", {"{{model}}": RELEASE.rate(_REQUESTS, "model")}, stacked=True),
            graph(
                "Failures",
                "reqps",
                "By model and status, as clients saw them.",
                {"{{model}} {{code}}": RELEASE.where(_FAILED).rate(_REQUESTS, "model, code") + " > 0"},
            ),
            graph(
                "Refused by a gateway",
                "reqps",
                "Bad input, unknown models and limits. These reach no scheduler.",
                {"{{code}}": RELEASE.rate("trimaran_gateway_refusals_total", "code")},
            ),
        ],
        "Latency": [
            graph("p99", "s", "At the gateway.", {"{{model}}": RELEASE.quantile(0.99, _AT_GATEWAY, "model")}),
            _missed_targets(RELEASE),
            graph("Queued", "none", "Requests that wait.", {"{{model}}": RELEASE.total(_PENDING, "model")}),
        ],
        "Models": [
            graph("Ready", "none", "1 while a version is ready.", {"{{model}}": ready}),
            _restarts(RELEASE),
            graph(
                "Memory",
                "bytes",
                "Resident host memory of each model's instances.",
                {"{{model}}": RELEASE.total("trimaran_model_memory_bytes", "model")},
                stacked=True,
            ),
        ],
        "Gateways, schedulers and control": [
            _process_cpu(RELEASE),
            _process_lag(RELEASE),
            graph(
                "Process memory",
                "bytes",
                "Resident. It grows with the tensors in flight.",
                {_PROCESS_LEGEND: RELEASE.total("trimaran_process_memory_bytes", _PROCESS)},
            ),
        ],
    }
    return page("overview", "Overview", rows)


def _model() -> Dashboard:
    on_the_path = RELEASE.where('part=~"gateway|scheduler"')
    rows = {
        "Which layer owns the latency": [
            graph(
                "Mean time in each layer",
                "s",
                "The band that widens owns the spike. Gateway and links: see the two process panels below. "
                "Queue: too few instances, or a batching delay. Transfer: large tensors, the network or a busy "
                "scheduler. Compute: the model, or an ensemble's steps.",
                {
                    "gateway and links": f"clamp_min({MODEL.mean(_AT_GATEWAY)} - {MODEL.mean(_AT_SCHEDULER)}, 0)",
                    "{{phase}}": MODEL.mean(_PHASES, "phase"),
                },
                stacked=True,
            ),
            graph(
                "p99 of each layer",
                "s",
                "For a spike that hits too few requests to move the mean. The totals contain the phases.",
                {
                    "total at the gateway": MODEL.quantile(0.99, _AT_GATEWAY),
                    "total at the scheduler": MODEL.quantile(0.99, _AT_SCHEDULER),
                    "{{phase}}": MODEL.quantile(0.99, _PHASES, "phase"),
                    "target": MODEL.most("trimaran_latency_target_seconds", "model"),
                },
            ),
        ],
        "The shared processes": [_process_cpu(on_the_path), _process_lag(on_the_path)],
        "Traffic": [
            graph(
                "Requests",
                "reqps",
                "By status. Calls from ensembles and other models pass no gateway, but count as successes.",
                {
                    "{{code}}": MODEL.rate(_REQUESTS, "code"),
                    "refused: {{code}}": MODEL.rate("trimaran_gateway_refusals_total", "code"),
                    "successes at the scheduler": MODEL.rate("nv_inference_request_success"),
                },
            ),
            graph(
                "Failures at the scheduler",
                "reqps",
                "BACKEND: the model. REJECTED: timed out in the queue. Turned away: mostly a full queue.",
                {
                    "{{reason}}": MODEL.rate("nv_inference_request_failure", "reason"),
                    "turned away": MODEL.rate("trimaran_refusals_total"),
                },
            ),
            _missed_targets(MODEL),
        ],
        "Queue and batches": [
            graph("Queued", "none", "Requests that wait.", {"version {{version}}": MODEL.total(_PENDING, "version")}),
            graph(
                "Batch size",
                "none",
                "In rows. The p90 is an estimate between powers of two.",
                {"mean": MODEL.mean("trimaran_batch_rows"), "p90": MODEL.quantile(0.9, "trimaran_batch_rows")},
            ),
            graph(
                "Why batches leave",
                "ops",
                "Many for `delay` with idle instances mean that the queue delay is pure latency.",
                {"{{reason}}": MODEL.rate("trimaran_batches_total", "reason")},
                stacked=True,
            ),
        ],
        "Instances": [
            _instances(MODEL, "state"),
            _busy_share(MODEL, "version"),
            _restarts(MODEL),
            graph(
                "Memory",
                "bytes",
                "Of all the model's instances.",
                {
                    "host": MODEL.total("trimaran_model_memory_bytes"),
                    "{{gpu_uuid}}": MODEL.total("trimaran_model_gpu_memory_bytes", "gpu_uuid"),
                },
            ),
        ],
        "Versions": [
            graph(
                "Share of the traffic",
                "percentunit",
                "As weights, a canary or a shadow set it.",
                {"version {{version}} ({{role}})": MODEL.most("trimaran_traffic_share", "version, role")},
            ),
            graph(
                "p99 by version",
                "s",
                "At the scheduler.",
                {"version {{version}}": MODEL.quantile(0.99, _AT_SCHEDULER, "version")},
            ),
            graph(
                "Load time",
                "s",
                "Of each version's last load.",
                {"version {{version}}": MODEL.most("nv_model_load_duration_secs", "version")},
            ),
        ],
    }
    return page("model", "Model", rows, one_of("model", RELEASE, "trimaran_model_ready"))


def _pools() -> Dashboard:
    requests = "trimaran_pool_requests_total"
    used, total = (RELEASE.most(f"nv_gpu_memory_{amount}_bytes", _GPU) for amount in ("used", "total"))
    rows = {
        "Pools": [
            graph(
                "Mean queue time",
                "s",
                "Each model counts by its traffic. A pool's autoscaler follows this.",
                {"{{pool}}": POOL.ratio("trimaran_pool_queue_seconds_total", requests, "pool")},
            ),
            _busy_share(POOL, "pool"),
            graph(
                "Requests",
                "reqps",
                "Sent to each pool's instances.",
                {"{{pool}} {{model}}": POOL.rate(requests, "pool, model")},
                stacked=True,
            ),
        ],
        "Nodes": [
            graph(
                "Nodes",
                "none",
                "Only in a cluster.",
                {"{{pool}} {{state}}": POOL.total("trimaran_nodes", "pool, state")},
            ),
            _instances(POOL, "pool", "state"),
            graph(
                "Host CPU",
                "percentunit",
                "Of the whole host, not of the container.",
                {"{{instance}}": RELEASE.most("nv_cpu_utilization", "instance")},
            ),
        ],
        "GPUs": [
            graph(
                "Utilization",
                "percentunit",
                "The share of the time in which a kernel ran.",
                {_GPU_LEGEND: RELEASE.most("nv_gpu_utilization", _GPU)},
            ),
            graph("Power", "watt", "What each GPU draws.", {_GPU_LEGEND: RELEASE.most("nv_gpu_power_usage", _GPU)}),
        ],
        "GPU memory": [
            graph("Used", "percentunit", "Other programs' share too.", {_GPU_LEGEND: f"{used} / {total}"}),
            graph(
                "By model",
                "bytes",
                "Empty in a container that cannot see the host's process ids.",
                {"{{model}} {{gpu_uuid}}": RELEASE.total("trimaran_model_gpu_memory_bytes", "model, gpu_uuid")},
                stacked=True,
            ),
        ],
    }
    return page("pools", "Pools and GPUs", rows, any_of("pool", RELEASE, "trimaran_instances"))


def _missed_targets(scope: Scope) -> Panel:
    endings = ("nv_inference_request_success", "nv_inference_request_failure", "trimaran_refusals_total")
    ended = " + ".join(scope.rate(counter, "model") for counter in endings)
    share = f"{scope.rate('trimaran_missed_targets_total', 'model')} / ({ended})"
    return graph("Missed targets", "percentunit", "Requests that outlasted latency_target_ms.", {"{{model}}": share})


def _restarts(scope: Scope) -> Panel:
    restarts = scope.increase("trimaran_instance_restarts_total", "model")
    return graph("Restarts", "none", "Instances that died and were replaced.", {"{{model}}": restarts})


def _instances(scope: Scope, *labels: str) -> Panel:
    lines = {" ".join("{{" + label + "}}" for label in labels): scope.total("trimaran_instances", ", ".join(labels))}
    return graph("Instances", "none", "Those that are waiting have died, and back off.", lines, stacked=True)


def _busy_share(scope: Scope, label: str) -> Panel:
    ready = scope.where('state="ready"').total("trimaran_instances", label)
    share = f"{scope.rate('trimaran_pool_busy_seconds_total', label)} / ({ready} > 0)"
    return graph("Busy share", "percentunit", "Of the ready instances' time.", {"{{" + label + "}}": share})


def _process_cpu(scope: Scope) -> Panel:
    lines = {_PROCESS_LEGEND: scope.rate("trimaran_process_cpu_seconds_total", _PROCESS)}
    return graph(
        "Process CPU", "percentunit", "Of one core, which is all that each can use. Near 100%, add one.", lines
    )


def _process_lag(scope: Scope) -> Panel:
    lines = {_PROCESS_LEGEND: scope.mean("trimaran_process_lag_seconds", _PROCESS)}
    return graph("Event loop lag", "s", "How long work waits for the process. It delays every model.", lines)
