{{- range $part := include "trimaran.parts" . | fromYaml }}
{{- if dig "autoscaling" "enabled" false $part }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $part.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "trimaran.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $part.name }}}
  minReplicas: {{ $part.autoscaling.minReplicas }}
  maxReplicas: {{ $part.autoscaling.maxReplicas }}
  metrics:
    {{- if $part.pool }}
    - type: External
      external:
        metric:
          name: trimaran_pool_queue_seconds
          selector:
            matchLabels: {release: {{ $.Release.Name | quote }}, pool: {{ $part.pool | quote }}}
        target: {type: Value, value: {{ int $part.autoscaling.targetQueueMilliseconds }}m}
    {{- else }}
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: {{ quote $part.autoscaling.targetCPU }}}
    {{- end }}
  {{- with $part.autoscaling.behavior }}
  behavior: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
