{{- /* Control and the head have none: a budget for a single pod would block every drain of its node. */}}
{{- range $part := include "trimaran.parts" . | fromYaml }}
{{- if dig "disruptionBudget" "enabled" false $part }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $part.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "trimaran.labels" $ | nindent 4 }}
spec:
  {{- if and $.Values.ray.kuberay $part.pool }}
  {{- /* Kubernetes cannot count the pods that a RayCluster wants, so maxUnavailable would allow no eviction. */}}
  minAvailable: {{ sub $part.replicas $part.disruptionBudget.maxUnavailable | max 0 }}
  {{- else }}
  maxUnavailable: {{ $part.disruptionBudget.maxUnavailable }}
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml $part.selector | nindent 6 }}
{{- end }}
{{- end }}
