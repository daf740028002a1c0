{{- $labels := include "trimaran.labels" . | fromYaml }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "trimaran.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $labels .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "trimaran.releaseLabels" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance], targetLabel: release}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: component}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "trimaran.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $labels .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | required "this copy of the chart lacks files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "trimaran.fullname" . }}-dashboards
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $labels .Values.dashboards.labels | toYaml | nindent 4 }}
  {{- with .Values.dashboards.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- /* Grafana's sidecar puts every chart's dashboards in one folder, by these names. */}}
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  trimaran-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- else }}
  {{- fail "this copy of the chart lacks files/dashboards" }}
  {{- end }}
{{- end }}
