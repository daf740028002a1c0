{{- define "trimaran.name" -}}
{{ .Values.nameOverride | default .Chart.Name }}
{{- end }}

{{/* Short enough that "-pool-" and a pool's name still fit in 63 characters. */}}
{{- define "trimaran.fullname" -}}
{{- $name := include "trimaran.name" . }}
{{- $joined := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) }}
{{- $full := .Values.fullnameOverride | default $joined }}
{{- if gt (len $full) 36 }}
{{- $full = printf "%s-%s" ($full | trunc 30 | trimSuffix "-") ($full | sha256sum | trunc 5) }}
{{- end }}
{{- $full }}
{{- end }}

{{- define "trimaran.releaseLabels" -}}
app.kubernetes.io/name: {{ include "trimaran.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* For objects, never for pods: a new version of the chart would restart the Ray head. */}}
{{- define "trimaran.labels" -}}
{{ include "trimaran.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Control's, which may be allowed to read the bucket. */}}
{{- define "trimaran.serviceAccountName" -}}
{{ .Values.serviceAccount.name | default (ternary (include "trimaran.fullname" .) "default" .Values.serviceAccount.create) }}
{{- end }}

{{/* The other parts', which is allowed nothing. */}}
{{- define "trimaran.plainAccountName" -}}
{{ ternary (printf "%s-unprivileged" (include "trimaran.fullname" .)) "default" .Values.serviceAccount.create }}
{{- end }}

{{- define "trimaran.secretName" -}}
{{ .Values.clusterSecret.existingSecret | default (include "trimaran.fullname" .) }}
{{- end }}

{{/* Takes an `image` value. */}}
{{- define "trimaran.image" -}}
{{ .repository }}:{{ .tag }}
{{- end }}
