{{- $parts := include "trimaran.parts" . | fromYaml }}
{{- $fullname := include "trimaran.fullname" . }}
{{- $isPlain := empty .Values.security.tls.existingSecret }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $fullname }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "trimaran.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector: {{- toYaml $parts.gateway.selector | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: http, appProtocol: {{ ternary "http" "https" $isPlain }}}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc, appProtocol: {{ ternary "kubernetes.io/h2c" "https" $isPlain }}}
{{- if .Values.security.admin.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $fullname }}-admin
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "trimaran.labels" . | nindent 4 }}
spec:
  selector: {{- toYaml $parts.gateway.selector | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: admin-http}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: admin-grpc}
{{- end }}
{{- range $part := list $parts.scheduler $parts.control $parts.head }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $part.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "trimaran.labels" $ | nindent 4 }}
spec:
  {{- if ne $part.component "scheduler" }}
  publishNotReadyAddresses: true # the other parts wait for it, and it may be waiting for them
  {{- end }}
  selector: {{- toYaml $part.selector | nindent 4 }}
  ports:
    {{- range $name, $port := $part.ports }}
    - {name: {{ $name }}, port: {{ $port }}}
    {{- end }}
{{- end }}
---
# Lists every pod for Prometheus, since each exports only its own metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ $fullname }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "trimaran.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "trimaran.releaseLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8002, targetPort: metrics}
