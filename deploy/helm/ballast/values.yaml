image:
  # Required: where you pushed the image of deploy/Dockerfile.
  repository: ""
  # The chart's appVersion by default.
  tag: ""
  pullSecrets: []

# Set `bucket` or `claim`.
storage:
  # s3://BUCKET/PREFIX. No volume is shared then.
  bucket: ""
  # A Secret whose keys are variables for the bucket: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and
  # AWS_REGION or AWS_ENDPOINT_URL.
  secret: ""
  # Otherwise the agents do not get that Secret, and their files go through the server.
  agentsHaveKey: true
  # A ReadWriteMany claim that `userId` may write to. Every pod sees it at /srv/ballast.
  claim: ""

# For every pod, where the cloud gives a bucket's credentials by that.
serviceAccountName: ""

userId: 7470

tls:
  # A Secret with tls.crt, tls.key and ca.crt. By default the chart makes one, and keeps it at upgrades.
  secret: ""
  # More names for the certificate that the chart makes, such as a load balancer's.
  extraNames: []

server:
  # A Secret with the first admin token, under `token`. By default the chart makes one.
  tokenSecret: ""
  flags: []
  database:
    size: 20Gi
    # A block device or a local disk: the server refuses a network filesystem.
    storageClass: ""
  serviceType: ClusterIP
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []

agent:
  # You make this Secret, with an agent's token under `token`. Until then the agents wait.
  # RELEASE-agent-token by default.
  tokenSecret: ""
  # Holds the agents at a release while the server is upgraded. image.tag by default.
  imageTag: ""
  # Required: how many nodes run an agent. Pods beyond the nodes that exist wait for more.
  nodes: null
  # For each node.
  gpus: 8
  cpuSlots: 0
  # Lets any submitter run code in the agents' pods: see docs/security.md.
  allowCommands: false
  flags: []
  # Such as HF_TOKEN, from a Secret, or NCCL's variables.
  env: []
  # A node that is short of memory first evicts the pods that use more than they request, so request
  # what the jobs take. With a memory limit, snapshots take up to three quarters of it.
  resources:
    requests: {cpu: "2", memory: 12Gi}
  priorityClassName: ""
  # Where the cluster mounts the NVIDIA driver's libraries in a pod, if the loader does not look
  # there. This default is GKE's.
  driverFolder: /usr/local/nvidia/lib64
  # For InfiniBand or RoCE: what the cluster's device plugin offers, such as rdma/hca. The pods then
  # get IPC_LOCK, which the restricted and baseline Pod Security levels forbid.
  rdma: {resource: "", count: 1}
  # Such as k8s.v1.cni.cncf.io/networks, for a second network.
  podAnnotations: {}
  # Gives NCCL the node's own interfaces. The network policy then no longer shields the ranks.
  hostNetwork: false
  # On the node's disk: uploads, and checkpoints on their way to the bucket. Empty for nine tenths
  # of what is free there.
  scratchSize: ""
  # NCCL's /dev/shm.
  sharedMemory: 8Gi
  # How long an evicted agent has to checkpoint its jobs.
  terminationGracePeriodSeconds: 600
  runtimeClassName: ""
  nodeSelector:
    nvidia.com/gpu.present: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # For models and data outside the shared claim.
  volumes: []
  volumeMounts: []

# Traffic between ranks is not encrypted, so only agents' pods may reach agents' pods.
networkPolicy: true

# Needs the Prometheus Operator.
monitoring:
  enabled: false
  # You make this Secret, with a reader's token under `token`. RELEASE-metrics-token by default.
  tokenSecret: ""
  # What your Prometheus selects monitors and rules by.
  labels: {}
  # --set-file monitoring.alerts=deploy/alerts.yml
  alerts: ""
