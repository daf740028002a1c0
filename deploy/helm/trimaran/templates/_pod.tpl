{{/* The pod template of a part. Takes (list $ PART). */}}
{{- define "trimaran.pod" -}}
{{- $root := first . }}
{{- $part := last . -}}
metadata:
  labels: {{- merge (dict) $part.selector ($part.podLabels | default dict) | toYaml | nindent 4 }}
  {{- with $part.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- $account := ternary "trimaran.serviceAccountName" "trimaran.plainAccountName" (eq $part.component "control") }}
  serviceAccountName: {{ $part.serviceAccountName | default (include $account $root) | quote }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ int $part.graceSeconds }}
  {{- include "trimaran.placement" . | nindent 2 }}
  {{- with $part.topologySpreadConstraints }}
  topologySpreadConstraints: {{- toYaml . | nindent 4 }}
  {{- end }}
  affinity:
    {{- if $part.affinity }}
    {{- toYaml $part.affinity | nindent 4 }}
    {{- else }}
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 50
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector: {matchLabels: {{ toJson $part.selector }}}
    {{- end }}
  containers:
    - name: {{ $part.component }}
      image: {{ include "trimaran.image" $part.image | quote }}
      imagePullPolicy: {{ $part.image.pullPolicy }}
      command: [trimaran]
      args: {{- concat $part.command ($part.extraArgs | default list) | toYaml | nindent 8 }}
      env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        - {name: HOME, value: /tmp}
        {{- /* For operators' commands, run by `kubectl exec`. */}}
        - {name: TRIMARAN_CONTROL_ADDRESS, value: "{{ include "trimaran.fullname" $root }}-control:8004"}
        - {name: TRIMARAN_CLUSTER_SECRET_FILE, value: /etc/trimaran/token}
        {{- with $part.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $part.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      ports:
        - {name: metrics, containerPort: 8002}
        {{- range $name, $port := $part.ports }}
        - {name: {{ $name }}, containerPort: {{ $port }}}
        {{- end }}
      {{- range $probe, $path := dict "startupProbe" "startup" "readinessProbe" "ready" "livenessProbe" "live" }}
      {{ $probe }}:
        httpGet: {path: /health/{{ $path }}, port: metrics}
        {{- with get $part $probe }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
      resources: {{- toYaml $part.resources | nindent 8 }}
      securityContext: {{- toYaml $part.securityContext | nindent 8 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: cluster-secret, mountPath: /etc/trimaran, readOnly: true}
        {{- with $part.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    - name: cluster-secret
      secret:
        secretName: {{ include "trimaran.secretName" $root | quote }}
        items: [{key: token, path: token}]
    {{- with $part.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

{{/* Where and as whom a part's pods run. Takes (list $ PART). */}}
{{- define "trimaran.placement" -}}
{{- $part := last . -}}
securityContext: {{- toYaml $part.podSecurityContext | nindent 2 }}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "priorityClassName" "runtimeClassName" }}
{{- with get $part $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
