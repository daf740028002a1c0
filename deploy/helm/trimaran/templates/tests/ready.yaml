{{- $gateway := (include "trimaran.parts" . | fromYaml).gateway }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "trimaran.fullname" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "trimaran.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "trimaran.placement" (list . $gateway) | nindent 2 }}
  containers:
    - name: test
      image: {{ include "trimaran.image" $gateway.image | quote }}
      imagePullPolicy: {{ $gateway.image.pullPolicy }}
      securityContext: {{- toYaml $gateway.securityContext | nindent 8 }}
      resources: {{- toYaml $gateway.resources | nindent 8 }}
      command:
        - python
        - -c
        - {{ .Files.Get "files/await_models.py" | toJson }}
        - {{ include "trimaran.fullname" . }}
        - {{ .Values.service.httpPort | quote }}
        - {{ .Values.service.grpcPort | quote }}
        {{- $security := .Values.security }}
        {{- if or $security.tls.existingSecret $security.apiKeys.existingSecret $security.jwt.issuer }}
        - guarded
        {{- end }}
