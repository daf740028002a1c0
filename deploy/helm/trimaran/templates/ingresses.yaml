{{- range $protocol, $settings := pick .Values.ingress "http" "grpc" }}
{{- if and $.Values.ingress.enabled $settings.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "trimaran.fullname" $ }}-{{ $protocol }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "trimaran.labels" $ | nindent 4 }}
  {{- with $settings.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $.Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $settings.tlsSecret }}
  tls: [{hosts: [{{ quote $settings.host }}], secretName: {{ quote . }}}]
  {{- end }}
  rules:
    - host: {{ quote $settings.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "trimaran.fullname" $ }}, port: {name: {{ $protocol }}}}
{{- end }}
{{- end }}
