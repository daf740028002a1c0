{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "trimaran.fullname" . }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "trimaran.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "trimaran.releaseLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "trimaran.releaseLabels" . | nindent 14 }}
    - ports: [{port: 8002}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "trimaran.fullname" . }}-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "trimaran.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "trimaran.releaseLabels" . | nindent 6 }}
      app.kubernetes.io/component: gateway
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 8001}]
      {{- with .Values.networkPolicy.clientsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if and .Values.security.admin.enabled .Values.security.admin.from }}
    - ports: [{port: 8005}, {port: 8006}]
      from: {{- toYaml .Values.security.admin.from | nindent 8 }}
    {{- end }}
{{- end }}
