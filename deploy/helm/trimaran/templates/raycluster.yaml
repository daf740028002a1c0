{{- if .Values.ray.kuberay }}
{{- /* KubeRay's init container, which waits for the head, takes these from the Ray container. */}}
{{- $token := list (dict "name" "RAY_AUTH_MODE" "value" "token") (dict "name" "RAY_AUTH_TOKEN_PATH" "value" "/etc/trimaran/token") }}
{{- $parts := include "trimaran.parts" . | fromYaml }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "trimaran.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "trimaran.labels" . | nindent 4 }}
  annotations:
    ray.io/overwrite-container-cmd: "true" # the pods run `trimaran node`, not `ray start`
spec:
  rayVersion: {{ .Values.ray.version | quote }}
  headGroupSpec:
    rayStartParams: {}
    template: {{- include "trimaran.pod" (list . $parts.head) | nindent 6 }}
  workerGroupSpecs:
    {{- range $part := $parts }}
    {{- if $part.pool }}
    {{- $_ := set $part "env" (concat $token ($part.env | default list)) }}
    - groupName: {{ $part.pool | quote }}
      replicas: {{ int $part.replicas }}
      rayStartParams: {}
      template: {{- include "trimaran.pod" (list $ $part) | nindent 8 }}
    {{- end }}
    {{- end }}
{{- end }}
