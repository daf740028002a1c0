# Prometheus rules. Each alert has an entry under its name in docs/guides/operations.md.
# Outside Kubernetes, list this file under `rule_files`; `namespace` and `release` are then simply absent.
groups:
  - name: trimaran
    rules:
      # At the gateway, so that a full queue, a full gateway and a lost scheduler count too. A caller's own mistakes do not.
      - alert: TrimaranRequestsFailing
        expr: |
          (
            sum by (namespace, release, model) (rate(trimaran_gateway_requests_total{code!~"OK|CANCELLED|INVALID_ARGUMENT"}[5m]))
            + sum by (namespace, release, model) (rate(trimaran_gateway_refusals_total{code=~"UNAVAILABLE|INTERNAL"}[5m]))
          ) / (
            sum by (namespace, release, model) (rate(trimaran_gateway_requests_total[5m]))
            + sum by (namespace, release, model) (rate(trimaran_gateway_refusals_total{code=~"UNAVAILABLE|INTERNAL"}[5m]))
          ) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail"
          runbook: docs/guides/operations.md#trimaranrequestsfailing

      # A model that hangs fails nothing and its queue stays short: its callers just pass their deadlines.
      - alert: TrimaranCallersGivingUp
        expr: |
          sum by (namespace, release, model) (rate(trimaran_gateway_requests_total{code="CANCELLED"}[5m]))
          / sum by (namespace, release, model) (rate(trimaran_gateway_requests_total[5m]))
          > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} are cancelled or time out"
          runbook: docs/guides/operations.md#trimarancallersgivingup

      - alert: TrimaranLatencyTargetMissed
        expr: |
          sum by (namespace, release, model) (rate(trimaran_missed_targets_total[5m]))
          / (
            sum by (namespace, release, model) (rate(nv_inference_request_success[5m]))
            + sum by (namespace, release, model) (rate(nv_inference_request_failure[5m]))
            + sum by (namespace, release, model) (rate(trimaran_refusals_total[5m]))
          ) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} miss its latency target"
          runbook: docs/guides/operations.md#trimaranlatencytargetmissed

      # The lowest depth, since a queue that empties now and then is only forming batches.
      - alert: TrimaranQueueGrowing
        expr: |
          sum by (namespace, release, model) (min_over_time(nv_inference_pending_request_count[2m]))
          > 10 + 1.2 * sum by (namespace, release, model) (min_over_time(nv_inference_pending_request_count[2m] offset 5m))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.model }} keeps growing, and holds {{ $value | humanize }} requests"
          runbook: docs/guides/operations.md#trimaranqueuegrowing

      # It must still be growing, so that the one step of a model's load does not count.
      - alert: TrimaranGpuMemoryGrowing
        expr: |
          max by (namespace, release, gpu_uuid) (
            predict_linear(nv_gpu_memory_used_bytes[30m], 2 * 3600) > nv_gpu_memory_total_bytes
            and delta(nv_gpu_memory_used_bytes[10m]) > 0
          )
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "At this rate {{ $labels.gpu_uuid }} runs out of memory within two hours"
          runbook: docs/guides/operations.md#trimarangpumemorygrowing

      # The first half is for a loop that backs off, and the second for one whose instances last a while.
      - alert: TrimaranCrashLoop
        expr: |
          max by (namespace, release, model) (trimaran_model_crash_looping) == 1
          or sum by (namespace, release, model) (increase(trimaran_instance_restarts_total[15m]))
          > 3 * clamp_min(sum by (namespace, release, model) (trimaran_instances), 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The instances of {{ $labels.model }} keep dying"
          runbook: docs/guides/operations.md#trimarancrashloop

      - alert: TrimaranModelNotReady
        expr: max by (namespace, release, model) (trimaran_model_ready) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No version of {{ $labels.model }} is ready"
          runbook: docs/guides/operations.md#trimaranmodelnotready

      # Without control the two alerts above have nothing to read.
      - alert: TrimaranControlAway
        expr: |
          count by (namespace, release) (trimaran_process_memory_bytes)
          unless count by (namespace, release) (trimaran_process_memory_bytes{part="control"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Control does not report, so no model loads and no dead instance is replaced
          runbook: docs/guides/operations.md#trimarancontrolaway
