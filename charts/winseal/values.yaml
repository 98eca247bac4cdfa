# README.md describes each value.

# Required: the public keys (age1...) that `winseal keygen` printed.
auditors: []
readers: []

image:
  repository: localhost/winseal
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""
listenAddress: 0.0.0.0
openShift: auto

# Servers outside the cluster, as ssh://USER@HOST:PORT.
remotes: []

agent:
  enabled: true
  existingSecret: winseal-ssh
  sshCert: false
  jump: ""
  proxy: ""
  # Most clusters want `changes`, as in values-example.yaml.
  preset: provenance
  formatVersion: 2
  auditRules: ""
  watch: []
  include: []
  exclude: []
  noArgv: false
  redact: []
  hashExe: false
  seeContainerFiles: false
  holdExec: false
  appSocketDir: ""
  maxSpool: 4GiB
  whenFull: lose
  drainSeconds: 20
  extraArgs: []
  stateDir: /var/lib/winseal
  bpfDir: /sys/fs/bpf
  maxSurge: 10%
  priorityClassName: auto
  sysAdminAtStart: true
  tolerations:
    - operator: Exists
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  resources:
    requests:
      cpu: 250m
      memory: 128Mi
    limits:
      memory: 512Mi
  seLinuxOptions:
    type: spc_t
  serviceAccountName: ""
  podLabels: {}
  podAnnotations: {}

server:
  enabled: false
  replicas: 1
  existingSecret: winseal-server
  quota: ""
  readingKeys: false
  extraArgs: []
  user: 64222
  storage:
    size: 100Gi
    storageClassName: ""
  networkPolicy:
    enabled: true
    metricsFrom:
      - namespaceSelector: {}
    readersFrom: []
    archiveEgress:
      - {}
  archive:
    enabled: false
    to: ""
    every: 10m
    retain: ""
    endpoint: ""
    region: ""
    existingSecret: winseal-bucket
    credentialChain: false
    extraArgs: []
    resources:
      requests:
        cpu: 10m
        memory: 64Mi
  prune:
    enabled: false
    every: 1h
    olderThan: ""
    maxSize: ""
    keep: ""
    extraArgs: []
    resources:
      requests:
        cpu: 10m
        memory: 64Mi
  priorityClassName: ""
  tolerations: []
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
    limits:
      memory: 2Gi
  serviceAccountName: ""
  podLabels: {}
  podAnnotations: {}

witness:
  enabled: false
  existingSecret: winseal-witness
  every: 10m
  tsa: ""
  user: 64223
  storage:
    size: 10Gi
    storageClassName: ""
  extraArgs: []
  priorityClassName: ""
  tolerations: []
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  resources:
    requests:
      cpu: 10m
      memory: 128Mi
  serviceAccountName: ""
  podLabels: {}
  podAnnotations: {}

verify:
  enabled: false
  existingSecret: winseal-verify
  every: 1h
  since: 6h
  maxGap: ""
  acks: ""
  user: 64223
  extraArgs: []
  priorityClassName: ""
  tolerations: []
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  resources:
    requests:
      cpu: 10m
      memory: 128Mi
  serviceAccountName: ""
  podLabels: {}
  podAnnotations: {}

podMonitor:
  enabled: false
  interval: 30s
  labels: {}

prometheusRule:
  enabled: false
  labels: {}
  without: []
