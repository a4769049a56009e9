# A release is one server with its workers. docs/guides/kubernetes.md shows the steps.

# The server's options, as in a --config file. model is required. With data the server runs that
# one job, and without it takes the jobs that you submit.
job: {}
#  model: Qwen/Qwen3-8B
#  data: train.jsonl  # in the data volume
#  batch-size: 64

image:
  # Required: where you pushed the images that the Dockerfile builds.
  repository: ""
  # For the server, and for workers without GPUs. By default VERSION-cpu.
  cpuTag: ""
  # By default VERSION-cuda12.
  cudaTag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

credentials:
  # Required: a Secret with the files that `nibble credentials` wrote.
  existingSecret: ""

# For gated and private models. Only the server gets it.
hubToken:
  existingSecret: ""
  key: token

# Any source of a volume. The server works in it, at /data, and cannot write there.
dataVolume: {}
#  persistentVolumeClaim:
#    claimName: datasets

serviceAccount:
  # An account of your own. Without one, the chart makes one, with these annotations.
  existing: ""
  annotations: {}

server:
  # For the results, the checkpoints, submitted data, the downloaded model and the packed base. It
  # outlives the release.
  storage:
    size: 100Gi
    # By default the cluster's.
    className: ""
    # In place of the two above.
    existingClaim: ""
  service:
    type: ClusterIP
    port: 7070
    annotations: {}
  # They may mount the volumes "data" and "state". Their securityContext has restricted defaults.
  initContainers: []
  # Time to write a checkpoint.
  terminationGracePeriodSeconds: 300
  resources:
    requests:
      cpu: "2"
      memory: 8Gi
  env: []
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []

workers:
  # Without a number there is one worker at first, and the count is left to `kubectl scale`: neither
  # an upgrade nor a GitOps controller then undoes it.
  replicas: null
  # Of each worker. With 0 it computes on the CPU.
  gpus: 1
  # As in a --config file, such as placement or cache-limit.
  options: {}
  # Scale the workers to zero when the one job has ended, or after `nibble stop` on a server that
  # takes jobs. It takes a Role for just that.
  releaseAtEnd: true
  # Any source of a volume, for the packed base. A worker that loses it fetches the base again.
  cacheVolume: {}
  # /dev/shm, for NCCL. It counts as the pod's memory.
  sharedMemory: 1Gi
  # They may mount the volume "cache".
  initContainers: []
  # A worker hands in its work on SIGTERM, or drops it after 20 s.
  terminationGracePeriodSeconds: 60
  resources:
    requests:
      cpu: "2"
      memory: 8Gi
  env: []
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  runtimeClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
    - {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}

networkPolicy:
  # Only the workers reach the server. Nothing reaches them, and they reach only it and DNS.
  enabled: true
  # Further peers that may reach the server, as in a NetworkPolicy's "from".
  serverFrom: []
  # Further rules for the workers, as in its "egress".
  workerEgress: []

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  # Otherwise each start would open the output's private files to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
