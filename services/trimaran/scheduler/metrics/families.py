"""The server's own metrics. Those named `nv_*` have Triton's names, types and units: dashboards depend on them."""

from trimaran.host.metrics import HOST_FAMILIES
from trimaran.host.metrics_port import PROCESS_CPU, PROCESS_MEMORY
from trimaran.telemetry.prometheus import Family, Kind

FAMILIES: list[Family] = [*HOST_FAMILIES]


def _family(name: str, kind: Kind, help_text: str) -> Family:
    FAMILIES.append(Family(name, kind, help_text))
    return FAMILIES[-1]


def is_reserved(name: str) -> bool:
    """Whether a model's own metric of this name would clash with the server's, present or to come."""
    is_taken = any(name in own.names for own in (*FAMILIES, PROCESS_CPU, PROCESS_MEMORY))
    return is_taken or name.startswith(("trimaran_", "nv_gpu_", "nv_energy_"))


SUCCESSES = _family("nv_inference_request_success", "counter", "Requests that succeeded, cache hits included")
FAILURES = _family("nv_inference_request_failure", "counter", "Requests that failed, by reason")
ROWS = _family("nv_inference_count", "counter", "Rows that the model computed for successful requests")
EXECUTIONS = _family("nv_inference_exec_count", "counter", "Batches that the model ran")
PENDING = _family("nv_inference_pending_request_count", "gauge", "Requests that wait for an instance")
LOAD_DURATION = _family("nv_model_load_duration_secs", "gauge", "Seconds that the model took to load")

REQUEST_TIME = _family("nv_inference_request_duration_us", "counter", "Microseconds from arrival to the answer")
QUEUE_TIME = _family("nv_inference_queue_duration_us", "counter", "Microseconds waiting for an instance")
INPUT_TIME = _family("nv_inference_compute_input_duration_us", "counter", "Microseconds moving inputs to the model")
INFER_TIME = _family("nv_inference_compute_infer_duration_us", "counter", "Microseconds running the model")
OUTPUT_TIME = _family("nv_inference_compute_output_duration_us", "counter", "Microseconds moving outputs back")

REQUEST_SUMMARY = _family("nv_inference_request_summary_us", "summary", REQUEST_TIME.help)
QUEUE_SUMMARY = _family("nv_inference_queue_summary_us", "summary", QUEUE_TIME.help)
INPUT_SUMMARY = _family("nv_inference_compute_input_summary_us", "summary", INPUT_TIME.help)
INFER_SUMMARY = _family("nv_inference_compute_infer_summary_us", "summary", INFER_TIME.help)
OUTPUT_SUMMARY = _family("nv_inference_compute_output_summary_us", "summary", OUTPUT_TIME.help)
FIRST_RESPONSE = _family(
    "nv_inference_first_response_histogram_ms", "histogram", "Milliseconds from arrival to the first response"
)

CACHE_HITS = _family("nv_cache_num_hits_per_model", "counter", "Requests answered from the response cache")
CACHE_MISSES = _family("nv_cache_num_misses_per_model", "counter", "Requests not found in the response cache")
CACHE_HIT_TIME = _family("nv_cache_hit_duration_per_model", "counter", "Microseconds looking up cache hits")
CACHE_MISS_TIME = _family("nv_cache_miss_duration_per_model", "counter", "Microseconds looking up and storing misses")
CACHE_HIT_SUMMARY = _family("nv_cache_hit_summary_per_model", "summary", CACHE_HIT_TIME.help)
CACHE_MISS_SUMMARY = _family("nv_cache_miss_summary_per_model", "summary", CACHE_MISS_TIME.help)

# Of the whole cache. Triton exports even the running totals as gauges.
CACHE_ALL_LOOKUPS = _family("nv_cache_num_lookups", "gauge", "Look-ups in the response cache")
CACHE_ALL_HITS = _family("nv_cache_num_hits", "gauge", "Look-ups that found a response")
CACHE_ALL_MISSES = _family("nv_cache_num_misses", "gauge", "Look-ups that found no response")
CACHE_LOOKUP_TIME = _family("nv_cache_lookup_duration", "gauge", "Microseconds looking up responses")
CACHE_INSERTION_TIME = _family("nv_cache_insertion_duration", "gauge", "Microseconds storing responses")
CACHE_ENTRIES = _family("nv_cache_num_entries", "gauge", "Responses in the local cache")
CACHE_EVICTIONS = _family("nv_cache_num_evictions", "gauge", "Responses dropped from the local cache to make room")
CACHE_UTILIZATION = _family("nv_cache_util", "gauge", "Used share of the local cache, from 0 to 1")

PINNED_TOTAL = _family("nv_pinned_memory_pool_total_bytes", "gauge", "Pinned memory that GPU instances may hold")
PINNED_USED = _family("nv_pinned_memory_pool_used_bytes", "gauge", "Pinned memory that GPU instances hold")

BATCHES = _family("trimaran_batches_total", "counter", "Batches sent to an instance, by why they went when they did")
REFUSALS = _family("trimaran_refusals_total", "counter", "Requests turned away without running, as by a full queue")
INSTANCES = _family("trimaran_model_instances", "gauge", "Instances that the model has or is starting")
MODEL_MEMORY = _family("trimaran_model_memory_bytes", "gauge", "Resident host memory of the model's instances")
MODEL_GPU_MEMORY = _family("trimaran_model_gpu_memory_bytes", "gauge", "GPU memory of the model's instances")
OPEN_SEQUENCES = _family("trimaran_open_sequences", "gauge", "Sequences that have started and not ended")

DURATION = _family("trimaran_request_duration_seconds", "histogram", "From arrival at the scheduler to the answer")
PHASE_DURATION = _family("trimaran_phase_duration_seconds", "histogram", "Time that a request spent in each phase")
BATCH_ROWS = _family("trimaran_batch_rows", "histogram", "Rows in each batch that ran")
TARGET = _family("trimaran_latency_target_seconds", "gauge", "The model's latency_target_ms")
MISSED_TARGETS = _family("trimaran_missed_targets_total", "counter", "Requests that ended later than the target")

POOL_REQUESTS = _family("trimaran_pool_requests_total", "counter", "Requests sent to the model's instances in a pool")
POOL_QUEUE_TIME = _family("trimaran_pool_queue_seconds_total", "counter", "Time that those requests had queued")
POOL_BUSY_TIME = _family("trimaran_pool_busy_seconds_total", "counter", "Time that those instances ran batches")
