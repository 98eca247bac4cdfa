{{- define "winseal.fullname" -}}
{{- $name := contains "winseal" .Release.Name | ternary .Release.Name (printf "%s-winseal" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 44 | trimSuffix "-" -}}
{{- end }}

{{/* For objects that have no namespace. */}}
{{- define "winseal.clusterWideName" -}}
{{ include "winseal.fullname" . }}.{{ .Release.Namespace }}
{{- end }}

{{/* It takes the top context as `top`, and `component`. */}}
{{- define "winseal.serviceAccountName" -}}
{{- (get .top.Values .component).serviceAccountName | default (printf "%s-%s" (include "winseal.fullname" .top) .component) -}}
{{- end }}

{{/* The components that are on, as a JSON list. */}}
{{- define "winseal.components" -}}
{{- $components := eq (toString .Values.agent.enabled) "false" | ternary list (list "agent") -}}
{{- range list "server" "witness" "verify" -}}
{{- if (get $.Values . | default dict).enabled }}{{ $components = append $components . }}{{ end -}}
{{- end -}}
{{- toJson $components -}}
{{- end }}

{{/* Not empty if the agent has to find paths in the node's root. */}}
{{- define "winseal.namesPaths" -}}
{{- with .Values.agent -}}
{{- if or .watch .auditRules .hashExe .holdExec (concat .include .exclude | join "\n" | regexMatch "(?m)^(exe|path)=") }}true{{ end -}}
{{- end -}}
{{- end }}

{{/* The agent's, as a YAML list. After `--reuse-values`, a value that the last release lacked is nil. */}}
{{- define "winseal.capabilities" -}}
- BPF # Loads the probes and their maps.
- PERFMON # Attaches them, and lets them read kernel structures.
- SYS_NICE # Busy pods cannot starve the thread that ships records.
- IPC_LOCK # Keys stay out of swap, whatever the runtime's memlock limit is.
{{- if or (include "winseal.namesPaths" .) .Values.agent.seeContainerFiles }}
- DAC_READ_SEARCH # Finds paths and mounts, and reads programs, in other users' folders.
{{- end }}
{{- if or .Values.agent.hashExe .Values.agent.seeContainerFiles }}
- SYS_PTRACE # Reaches a container's programs and its /etc/passwd through /proc.
{{- end }}
{{- if .Values.agent.holdExec }}
- SYS_ADMIN # For fanotify's permission events.
{{- else if ne (toString .Values.agent.sysAdminAtStart) "false" }}
- SYS_ADMIN # Debian and Ubuntu ask it for perf events. The agent gives it up once it has attached.
{{- end }}
{{- end }}

{{- define "winseal.selector" -}}
app.kubernetes.io/name: winseal
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "winseal.labels" -}}
{{ include "winseal.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The servers that agents choose from, as a JSON list. */}}
{{- define "winseal.remotes" -}}
{{- $remotes := .Values.remotes -}}
{{- if .Values.server.enabled -}}
{{- if $remotes }}{{ fail "give either remotes or server.enabled: an agent ships to one set of servers" }}{{ end -}}
{{- $name := printf "%s-server" (include "winseal.fullname" .) -}}
{{- range until (int .Values.server.replicas) -}}
{{- $remotes = append $remotes (printf "ssh://winseal@%s-%d.%s.%s.svc:2222" $name . $name $.Release.Namespace) -}}
{{- end -}}
{{- end -}}
{{- toJson $remotes -}}
{{- end }}

{{/* A pod's metadata. It takes the top context as `top`, and `component`. */}}
{{- define "winseal.podMetadata" -}}
{{- $values := get .top.Values .component -}}
labels:
  {{- include "winseal.selector" .top | nindent 2 }}
  app.kubernetes.io/component: {{ .component }}
  {{- with $values.podLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- $annotations := deepCopy ($values.podAnnotations | default dict) }}
{{- with $values.auditRules }}
{{- $annotations = set $annotations "checksum/audit-rules" (sha256sum .) }}
{{- end }}
{{- with $annotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* What the spec of every pod has. It takes the same. */}}
{{- define "winseal.podSpec" -}}
{{- $values := get .top.Values .component -}}
serviceAccountName: {{ include "winseal.serviceAccountName" . }}
automountServiceAccountToken: false
# A Service named winseal would set WINSEAL_* variables, which are read as options.
enableServiceLinks: false
{{- with .top.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with $values.priorityClassName }}
priorityClassName: {{ eq . "auto" | ternary (include "winseal.clusterWideName" $.top) . | quote }}
{{- end }}
{{- range $key := list "tolerations" "nodeSelector" "affinity" }}
{{- with get $values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* The security context of a pod that runs as this uid. */}}
{{- define "winseal.unprivilegedPod" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ int . }}
  runAsGroup: {{ int . }}
  fsGroup: {{ int . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "winseal.unprivilegedContainer" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* It takes `size` and `storageClassName`. */}}
{{- define "winseal.claim" -}}
volumeClaimTemplates:
  - metadata:
      name: data
    spec:
      accessModes: [ReadWriteOnce]
      {{- with .storageClassName }}
      storageClassName: {{ quote . }}
      {{- end }}
      resources:
        requests:
          storage: {{ quote .size }}
{{- end }}

{{/*
The container of a command that repeats itself, without its mounts. It takes `top`, `command`, `port`, the job's
`values`, `args`, and `options`, of which the empty ones are left out.
*/}}
{{- define "winseal.job" -}}
{{- if not (and .values.every (hasKey .values "extraArgs")) -}}
{{- fail (printf "%s lacks its defaults; in place of --reuse-values, upgrade with --reset-then-reuse-values" .command) -}}
{{- end -}}
name: {{ .command }}
{{ include "winseal.image" .top }}
args:
  - {{ .command }}
  - --every={{ .values.every }}
  - --metrics={{ .top.Values.listenAddress }}:{{ .port }}
  {{- range $option, $value := .options }}
  {{- with $value }}
  - {{ printf "--%s=%s" $option . | quote }}
  {{- end }}
  {{- end }}
  {{- range concat .args .values.extraArgs }}
  - {{ quote . }}
  {{- end }}
ports:
  - {name: {{ .command }}, containerPort: {{ .port }}}
resources: {{ toJson .values.resources }}
{{ include "winseal.unprivilegedContainer" . }}
{{- end }}

{{- define "winseal.image" -}}
{{- with .Values.image -}}
image: "{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}"
imagePullPolicy: {{ .pullPolicy }}
{{- end -}}
{{- end }}

{{/* None of these depends on the other end of the connection. */}}
{{- define "winseal.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}
