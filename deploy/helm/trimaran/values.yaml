# docs/guides/kubernetes.md explains these values, and values.schema.json checks them.

image:
  repository: trimaran # build it from deploy/images, and push it to your registry
  tag: "" # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

nameOverride: ""
fullnameOverride: ""

# Where the models are. Only control reads them. With neither key, the image's two example models are served.
repository:
  paths: [] # s3://, gs:// or as:// addresses, or folders of control's image; default: /models if there is a volume
  volume: {} # mounted at /models, such as {persistentVolumeClaim: {claimName: models}}

# More flags of `trimaran serve`, for every part but the Ray head, such as [--model-control-mode=poll].
extraArgs: []

# Every part takes the keys of `defaults`. A part's lists add to these, and its other keys win.
# The Ray head takes no extraArgs, env, envFrom or volumes from here, so that changing them does not restart it.
defaults:
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  resources: {}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {} # default: spread each part's pods over nodes where possible
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: "" # an account that exists; default: see `serviceAccount`
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  # The timing of the probes.
  startupProbe: {periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 600}
  readinessProbe: {periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 3}
  livenessProbe: {periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}

# Besides the keys of `defaults`, every part takes `image` and `extraArgs`.
gateway:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  drainDelaySeconds: 5 # a stopping pod serves on for this long, while the Service forgets it
  exitTimeoutSeconds: 30 # and then gives open requests this long
  maxConnectionAgeSeconds: 120 # gRPC clients then reconnect, and so find new gateways; 0 is never
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    targetCPU: 600m # for each pod; a gateway uses one core at most
    behavior: {}

scheduler:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  exitTimeoutSeconds: 90 # how long a stopping pod may wait for control to give its models to another
  disruptionBudget: {enabled: true, maxUnavailable: 1}

control:
  resources:
    requests: {cpu: 50m, memory: 512Mi}
  # The wanted state, and a copy of each served model.
  persistence:
    enabled: true
    existingClaim: ""
    storageClass: "" # default: the cluster's
    size: 20Gi

# The Ray head. An upgrade that changes nothing of it but the top-level image leaves it running.
head:
  resources:
    requests: {cpu: 50m, memory: 384Mi}
  # With a Redis behind it, workers outlive a restart of the head.
  redis:
    address: "" # HOST:PORT
    passwordSecret: {} # {name: SECRET, key: KEY}

# The pods that run models, by the name that a model gives as `pool` in trimaran.yaml.
# Each takes the keys of `poolDefaults` and `defaults`. Remove this one with `default: null`.
pools:
  default: {}
  # gpu:
  #   replicas: 2
  #   image: {tag: 0.1.0-gpu}
  #   resources: {limits: {nvidia.com/gpu: 1, memory: 16Gi}}
  #   tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]

poolDefaults:
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  exitTimeoutSeconds: 300 # how long a stopping pod serves on while its models load elsewhere
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0} # with no GPU to spare, swap the two numbers
  cacheVolume: {} # keeps models' files from pod to pod, such as {persistentVolumeClaim: {claimName: cache}}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  # Needs Prometheus, and prometheus-adapter with the rule in deploy/helm/prometheus-adapter.yaml.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    targetQueueMilliseconds: 50 # the mean wait of the pool's requests
    # Queue time grows much faster than load, so it says which way to go but not how far.
    behavior:
      scaleUp:
        stabilizationWindowSeconds: 30
        policies: [{type: Percent, value: 50, periodSeconds: 60}]
      scaleDown:
        stabilizationWindowSeconds: 300
        policies: [{type: Pods, value: 1, periodSeconds: 120}]

ray:
  version: 2.61.0 # of Ray in the image; a change restarts the head
  kuberay: false # render the head and the pools as a RayCluster, for the KubeRay operator

# What the parts prove to each other. By default it is made at install, and kept by upgrades.
clusterSecret:
  existingSecret: "" # a Secret with the key `token`

# docs/guides/security.md explains these. A change to one of their Secrets needs no restart.
security:
  tls:
    existingSecret: "" # with tls.crt and tls.key, as cert-manager writes it; for HTTP and gRPC
    mutual: false # clients need a certificate that the Secret's ca.crt has signed
  apiKeys:
    existingSecret: "" # with the key keys.yaml
  jwt:
    issuer: ""
    audience: ""
    jwksUrl: ""
    existingSecret: "" # in place of jwksUrl: with the key `keys`, in PEM or JWKS form
  admin:
    enabled: false # admin calls move to the Service NAME-admin
    from: [] # a NetworkPolicy's `from`; empty is only this release's pods and `kubectl port-forward`
  clusterTls:
    existingSecret: "" # with tls.crt, tls.key and ca.crt; the certificate must name NAME-control

service:
  type: ClusterIP
  httpPort: 8000
  grpcPort: 8001
  annotations: {}
  loadBalancerSourceRanges: []

# One Ingress for each protocol that has a host, since controllers choose the protocol by annotation.
ingress:
  enabled: false
  allowUnauthenticated: false # without this it needs security.apiKeys or security.jwt
  className: ""
  http: {host: "", tlsSecret: "", annotations: {}}
  grpc: {host: "", tlsSecret: "", annotations: {}}

# Control's account. The other parts get NAME-unprivileged, or the namespace's default if `create` is false.
serviceAccount:
  create: true
  name: ""
  annotations: {} # such as a cloud identity that may read the bucket

# Only this release's pods reach its internal ports. Each list is a NetworkPolicy's `from`; empty is anyone.
networkPolicy:
  enabled: true
  clientsFrom: [] # HTTP and gRPC
  metricsFrom: []

# The first two need the Prometheus operator, and the third Grafana's dashboard sidecar.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}
