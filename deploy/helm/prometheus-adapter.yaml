# Values for the prometheus-adapter chart: the metric that the pools' autoscalers read. One rule serves every release.
#
# It is the mean queue time of a pool's requests, so each model counts by its traffic, and an idle or empty pool reads 0.
rules:
  external:
    - seriesQuery: trimaran_nodes{namespace!="",pool!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
      name:
        as: trimaran_pool_queue_seconds
      metricsQuery: >-
        sum by (pool) (rate(trimaran_pool_queue_seconds_total{<<.LabelMatchers>>}[1m]))
        / clamp_min(sum by (pool) (rate(trimaran_pool_requests_total{<<.LabelMatchers>>}[1m])), 0.001)
        or 0 * max by (pool) (trimaran_nodes{<<.LabelMatchers>>})
