# Every option that needs no operator. No node has the label, so no pod starts.
imagePullSecrets: [{name: registry}]
repository:
  paths: [s3://bucket/models, /models/text]
  volume: {persistentVolumeClaim: {claimName: models}}
extraArgs: [--log-verbose=1]
defaults:
  nodeSelector: {trimaran/nowhere: "true"}
  env: [{name: EVERYWHERE, value: "1"}]
  volumes: [{name: certificates, secret: {secretName: certificates}}]
  volumeMounts: [{name: certificates, mountPath: /certificates}]
  podLabels: {team: search}
  podAnnotations: {owner: "search: {{ text }}"}
  topologySpreadConstraints: [{maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}]
gateway:
  autoscaling: {enabled: true}
control:
  envFrom: [{secretRef: {name: bucket-keys}}]
  persistence: {storageClass: none-such}
head:
  redis: {address: "redis:6379", passwordSecret: {name: redis, key: password}}
pools:
  gpu:
    image: {tag: gpu}
    extraArgs: [--log-verbose=2]
    env: [{name: HERE, value: "2"}]
    resources: {limits: {nvidia.com/gpu: 1, memory: 16Gi}}
    nodeSelector: {accelerator: h100}
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    cacheVolume: {persistentVolumeClaim: {claimName: cache}}
    autoscaling: {enabled: true, targetQueueMilliseconds: 20}
service: {type: NodePort, grpcPort: 9001}
ingress:
  enabled: true
  allowUnauthenticated: true
  className: nginx
  http: {host: http.example.com}
  grpc:
    host: grpc.example.com
    tlsSecret: grpc-certificate
    annotations: {nginx.ingress.kubernetes.io/backend-protocol: GRPC}
serviceAccount:
  annotations: {example.com/role: reader}
networkPolicy:
  clientsFrom: [{namespaceSelector: {matchLabels: {team: search}}}]
  metricsFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
