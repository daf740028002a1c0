{{- range $part := include "trimaran.parts" . | fromYaml }}
{{- if not (and $.Values.ray.kuberay (has $part.component (list "head" "worker"))) }}
{{- $pod := include "trimaran.pod" (list $ $part) | fromYaml }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $part.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) $part.selector (include "trimaran.labels" $ | fromYaml) | toYaml | nindent 4 }}
  {{- if eq $part.component "head" }}
  {{- /*
  Every worker goes with the head, and the head runs little but Ray. So while it is healthy, and nothing else about it
  changes (its pod names Ray's version), it keeps the image that it has.
  */}}
  {{- $container := first $pod.spec.containers }}
  {{- $image := $container.image }}
  {{- $_ := unset $container "image" }}
  {{- $checksum := list $pod $.Values.head.image | toJson | sha256sum }}
  {{- $running := lookup "apps/v1" "Deployment" $.Release.Namespace $part.name }}
  {{- if and (dig "status" "readyReplicas" 0 $running) (eq $checksum (dig "metadata" "annotations" "trimaran/checksum" "" $running)) }}
  {{- $image = (first $running.spec.template.spec.containers).image }}
  {{- end }}
  {{- $_ := set $container "image" $image }}
  annotations: {trimaran/checksum: {{ quote $checksum }}}
  {{- end }}
spec:
  {{- if has $part.component (list "control" "head") }}
  replicas: 1
  strategy: {type: Recreate}
  {{- else }}
  {{- if not (dig "autoscaling" "enabled" false $part) }}
  replicas: {{ int $part.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ $part.rollingUpdate | default (dict "maxSurge" "100%" "maxUnavailable" 0) | toJson }}
  {{- end }}
  selector:
    matchLabels: {{- toYaml $part.selector | nindent 6 }}
  template: {{- toYaml $pod | nindent 4 }}
{{- end }}
{{- end }}
