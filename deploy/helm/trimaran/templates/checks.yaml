{{- /* The faults that values.schema.json cannot see, or cannot explain. Nothing is rendered here. */}}
{{- $faults := list }}
{{- $values := .Values }}
{{- $parts := include "trimaran.parts" . | fromYaml }}
{{- $fullname := include "trimaran.fullname" . }}
{{- $instead := dict
  "--model-repository" "set repository.paths"
  "--model-store" "set repository.paths"
  "--http-port" "set service.httpPort"
  "--grpc-port" "set service.grpcPort"
  "--drain-delay-secs" "set gateway.drainDelaySeconds"
  "--exit-timeout-secs" "set the part's exitTimeoutSeconds"
  "--grpc-max-connection-age" "set gateway.maxConnectionAgeSeconds"
  "--gateways" "set gateway.replicas"
  "--schedulers" "set scheduler.replicas"
  "--cluster-secret-file" "set clusterSecret.existingSecret"
  "--redis-address" "set head.redis.address"
  "--state-dir" "set control.persistence"
  "--model-cache-dir" "set the pool's cacheVolume"
  "--pool" "name the pool under pools" }}
{{- range list "allow-metrics" "metrics-port" "metrics-address" "http-address" "listen-address" "link-port" "launcher" "control-address" "schedulers-address" "ray-address" "advertise-address" }}
{{- $_ := set $instead (print "--" .) "remove it" }}
{{- end }}

{{- if not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" $fullname) }}
{{- $faults = append $faults (printf "'%s' cannot name a Service, which starts with a letter and has no dots: rename the release, or set fullnameOverride" $fullname) }}
{{- end }}

{{- $hasPool := false }}
{{- range $part := $parts }}
{{- $key := ternary $part.component (print "pools." $part.pool) (empty $part.pool) }}
{{- $hasPool = or $hasPool $part.pool }}

{{- range $part.extraArgs }}
{{- $flag := regexFind "^[^= ]*" . }}
{{- if hasKey $instead $flag }}
{{- $faults = append $faults (printf "extraArgs has %s, which the chart decides: %s" $flag (get $instead $flag)) }}
{{- else if and (hasPrefix "--" .) (hasPrefix (print $flag " ") .) }}
{{- $faults = append $faults (printf "extraArgs has '%s': write %s=VALUE" . $flag) }}
{{- end }}
{{- end }}

{{- if regexMatch "[:@][^/]*$" $part.image.repository }}
{{- $faults = append $faults (printf "image.repository is '%s': move what follows the name to image.tag" $part.image.repository) }}
{{- end }}

{{- if dig "autoscaling" "enabled" false $part }}
{{- if gt (int $part.autoscaling.minReplicas) (int $part.autoscaling.maxReplicas) }}
{{- $faults = append $faults (printf "%s.autoscaling.minReplicas is above maxReplicas" $key) }}
{{- end }}
{{- if and $part.pool $values.ray.kuberay }}
{{- $faults = append $faults (printf "%s.autoscaling needs a Deployment to scale: turn it or ray.kuberay off" $key) }}
{{- end }}
{{- end }}

{{- with $part.rollingUpdate }}
{{- if and (has (toString .maxSurge) (list "0" "0%")) (has (toString .maxUnavailable) (list "0" "0%")) }}
{{- $faults = append $faults (printf "%s.rollingUpdate has maxSurge and maxUnavailable both 0, so no pod could be replaced: raise one" $key) }}
{{- end }}
{{- end }}

{{- $gpus := dig "resources" "requests" "nvidia.com/gpu" 0 $part }}
{{- if and $gpus (ne (toString $gpus) (dig "resources" "limits" "nvidia.com/gpu" 0 $part | toString)) }}
{{- $faults = append $faults (printf "%s.resources has nvidia.com/gpu under requests: put it under limits" $key) }}
{{- end }}

{{- $volumes := list "tmp" "cluster-secret" }}
{{- range $part.volumes }}
{{- if has .name $volumes }}
{{- $faults = append $faults (printf "%s has two volumes named '%s', counting the chart's own: rename yours" $key .name) }}
{{- end }}
{{- $volumes = append $volumes .name }}
{{- end }}
{{- range $part.volumeMounts }}
{{- if not (has .name $volumes) }}
{{- $faults = append $faults (printf "%s mounts '%s', which is not among its volumes" $key .name) }}
{{- end }}
{{- end }}
{{- end }}

{{- if not $hasPool }}
{{- $faults = append $faults "pools is empty, so no model could run: add one, such as pools.default.replicas=1" }}
{{- end }}
{{- if and $values.ingress.enabled (not $values.ingress.http.host) (not $values.ingress.grpc.host) }}
{{- $faults = append $faults "ingress.enabled needs ingress.http.host or ingress.grpc.host" }}
{{- else if and $values.ingress.enabled (eq $values.ingress.http.host $values.ingress.grpc.host) }}
{{- $faults = append $faults "ingress.http.host and ingress.grpc.host must differ" }}
{{- end }}
{{- $keyFlags := regexMatch "\"--(api-keys-file|jwt-issuer)[=\"]" (toJson (concat $parts.gateway.command ($parts.gateway.extraArgs | default list))) }}
{{- if and $values.ingress.enabled (not $keyFlags) (not $values.ingress.allowUnauthenticated) }}
{{- $faults = append $faults "ingress.enabled would let anyone call and manage the models: set security.apiKeys or security.jwt, or ingress.allowUnauthenticated=true if that is meant" }}
{{- end }}
{{- if eq (int $values.service.httpPort) (int $values.service.grpcPort) }}
{{- $faults = append $faults "service.httpPort and service.grpcPort must differ" }}
{{- end }}
{{- if and $values.service.loadBalancerSourceRanges (ne $values.service.type "LoadBalancer") }}
{{- $faults = append $faults "service.loadBalancerSourceRanges needs service.type=LoadBalancer" }}
{{- end }}
{{- if and $values.head.redis.passwordSecret (not $values.head.redis.address) }}
{{- $faults = append $faults "head.redis.passwordSecret needs head.redis.address" }}
{{- end }}
{{- if and $values.repository.volume $values.repository.paths (not (regexMatch "\"/models[/\"]" (toJson $values.repository.paths))) }}
{{- $faults = append $faults "repository.volume is mounted at /models, which is not in repository.paths: add it, or a folder in it" }}
{{- end }}

{{- $jwt := $values.security.jwt }}
{{- if and (compact (values $jwt)) (not (and $jwt.issuer $jwt.audience (ne (empty $jwt.jwksUrl) (empty $jwt.existingSecret)))) }}
{{- $faults = append $faults "security.jwt needs issuer, audience, and one of jwksUrl and existingSecret" }}
{{- end }}
{{- if and $values.security.tls.mutual (not $values.security.tls.existingSecret) }}
{{- $faults = append $faults "security.tls.mutual needs security.tls.existingSecret" }}
{{- end }}

{{- with $faults }}
{{- fail (printf "wrong values:\n- %s" (uniq . | join "\n- ")) }}
{{- end }}
