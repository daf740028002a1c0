{{- if not .Values.clusterSecret.existingSecret }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "trimaran.fullname" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "trimaran.fullname" . }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "trimaran.labels" $ | nindent 4 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $installed | quote }}
{{- end }}
