{{- if has "agent" (include "winseal.components" . | fromJsonArray) }}
{{- $agent := .Values.agent }}
{{- $pod := dict "top" . "component" "agent" }}
{{- $remotes := include "winseal.remotes" . | fromJsonArray }}
{{- $filters := concat $agent.include $agent.exclude | join "\n" }}
{{- $namesPaths := include "winseal.namesPaths" . }}
{{- $readOnly := "readOnly: true" }}
{{- if semverCompare ">=1.31.0-0" .Capabilities.KubeVersion.Version }}
{{- $readOnly = "readOnly: true, recursiveReadOnly: IfPossible" }}
{{- end }}
{{- $namesCgroups := regexMatch "(?m)^cgroup=" $filters }}
{{- if and $remotes (eq $agent.whenFull "expire") }}
{{- fail "agent.whenFull=expire would remove records before a server has them; it is for clusters with no server" }}
{{- end }}
{{- with $agent.auditRules }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "winseal.fullname" $ }}-audit-rules
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "winseal.labels" $ | nindent 4 }}
data:
  audit.rules: {{ toJson . }}
---
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "winseal.fullname" . }}-agent
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "winseal.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "winseal.selector" . | nindent 6 }}
      app.kubernetes.io/component: agent
  # The new pod starts beside the old one and takes over from it, so recording never stops.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ $agent.maxSurge }}
      maxUnavailable: {{ eq (toString $agent.maxSurge) "0" | ternary "10%" "0" }}
  template:
    metadata:
      {{- include "winseal.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "winseal.podSpec" $pod | nindent 6 }}
      # For the snapshot of the processes that were there first.
      hostPID: true
      terminationGracePeriodSeconds: {{ add $agent.drainSeconds 30 }}
      containers:
        - name: agent
          {{- include "winseal.image" . | nindent 10 }}
          args:
            - run
            - --name=$(NODE_NAME)
            - --instance=$(POD_UID)
            - --dir=/var/lib/winseal
            - --pin=/bpf/{{ .Release.Namespace }}_{{ .Release.Name | replace "." "_" }}
            - --host-root=/host
            - --metrics={{ .Values.listenAddress }}:9477
            - --preset={{ $agent.preset }}
            {{- with $agent.formatVersion }}
            - --format-version={{ . }}
            {{- end }}
            - --max-spool={{ $agent.maxSpool }}
            - --when-full={{ $agent.whenFull }}
            - --drain-timeout={{ $agent.drainSeconds }}s
            {{- $lists := dict "auditor" .Values.auditors "reader" .Values.readers "remote" $remotes }}
            {{- range $option, $values := merge $lists (pick $agent "watch" "include" "exclude") }}
            {{- range $values }}
            - {{ printf "--%s=%s" $option (trim .) | replace "$" "$$" | quote }}
            {{- end }}
            {{- end }}
            {{- if $remotes }}
            - --ssh-key=/etc/winseal/ssh_key
            - --known-hosts=/etc/winseal/known_hosts
            {{- if $agent.sshCert }}
            - --ssh-cert=/etc/winseal/ssh_key-cert.pub
            {{- end }}
            {{- range $option, $value := pick $agent "jump" "proxy" }}
            {{- with $value }}
            - {{ printf "--%s=%s" $option . | replace "$" "$$" | quote }}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- if .Values.server.enabled }}
            - --server-user={{ int .Values.server.user }}
            {{- end }}
            {{- if $agent.noArgv }}
            - --no-argv
            {{- end }}
            {{- range $agent.redact }}
            - {{ printf "--redact=%s" . | replace "$" "$$" | quote }}
            {{- end }}
            {{- if $agent.auditRules }}
            - --audit-rules=/rules/audit.rules
            {{- end }}
            {{- if $agent.hashExe }}
            - --hash-exe
            {{- end }}
            {{- if $agent.holdExec }}
            - --hold-exec
            {{- end }}
            {{- if $agent.appSocketDir }}
            - --app-socket=/run/winseal/app.sock
            {{- end }}
            {{- range $agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            {{- if $remotes }}
            # For one with a password, which arguments would show to all.
            - name: WINSEAL_PROXY
              valueFrom: {secretKeyRef: {name: {{ quote $agent.existingSecret }}, key: proxy, optional: true}}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9477}
          {{- include "winseal.probes" . | nindent 10 }}
          resources: {{ toJson $agent.resources }}
          securityContext:
            # A container's added capabilities reach only root.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {{ toJson $agent.seLinuxOptions }}
            capabilities:
              drop: [ALL]
              add:
                {{- include "winseal.capabilities" . | nindent 16 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/winseal}
            # Not below /sys, where the runtimes' AppArmor profiles forbid writing.
            - {name: bpf, mountPath: /bpf}
            - {name: machine-id, mountPath: /etc/machine-id, readOnly: true}
            - {name: tracing, mountPath: /sys/kernel/tracing, readOnly: true}
            {{- if $agent.holdExec }}
            # It must see later mounts, and Kubernetes cannot make those read-only.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- else }}
            - {name: host, mountPath: {{ if $namesPaths }}/host{{ else }}/host/var/log{{ end }}, {{ $readOnly }}}
            {{- end }}
            {{- if not $namesPaths }}
            - {name: accounts, mountPath: /host/etc, readOnly: true}
            {{- end }}
            {{- if $agent.auditRules }}
            - {name: rules, mountPath: /rules, readOnly: true}
            {{- end }}
            {{- if $namesCgroups }}
            - {name: cgroups, mountPath: /sys/fs/cgroup, {{ $readOnly }}}
            {{- end }}
            {{- if $agent.appSocketDir }}
            - {name: app, mountPath: /run/winseal}
            {{- end }}
            {{- if $remotes }}
            - {name: ssh, mountPath: /etc/winseal, readOnly: true}
            {{- end }}
      volumes:
        - name: state
          hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}
        - name: bpf
          hostPath: {path: {{ quote $agent.bpfDir }}, type: Directory}
        # Tells a cloned disk from the node that made it.
        - name: machine-id
          hostPath: {path: /etc/machine-id, type: File}
        # It has the ids of the tracepoints, for a kernel that preempts raw ones.
        - name: tracing
          hostPath: {path: /sys/kernel/tracing, type: Directory}
        # The kubelet's log folders name the pods. The rest is needed only to find paths and programs, and to hold execs.
        - name: host
          hostPath: {path: {{ if $namesPaths }}/{{ else }}/var/log{{ end }}, type: Directory}
        {{- if not $namesPaths }}
        # For the names of users. A mount of /etc/passwd alone would miss its replacement.
        - name: accounts
          hostPath: {path: /etc, type: Directory}
        {{- end }}
        {{- if $agent.auditRules }}
        - name: rules
          configMap: {name: {{ include "winseal.fullname" . }}-audit-rules}
        {{- end }}
        {{- if $namesCgroups }}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        {{- end }}
        {{- with $agent.appSocketDir }}
        - name: app
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $remotes }}
        - name: ssh
          secret: {secretName: {{ quote $agent.existingSecret }}, defaultMode: 256}
        {{- end }}
{{- end }}
