{{- if .Values.server.enabled }}
{{- $server := .Values.server }}
{{- $name := printf "%s-server" (include "winseal.fullname" .) }}
{{- $pod := dict "top" . "component" "server" }}
{{- $archive := $server.archive | default dict }}
{{- $prune := $server.prune | default dict }}
{{- $prefix := "" }}
{{- $bucket := dict }}
{{- $role := list }}
{{- $environment := dict }}
{{- if $archive.enabled }}
{{- /* Each replica needs its own prefix. */}}
{{- $prefix = printf "%s/$(POD_NAME)" (required "give server.archive.to, as s3://BUCKET/PREFIX" $archive.to | trimSuffix "/") }}
{{- $bucket = pick $archive "endpoint" "region" }}
{{- $environment = "env: [{name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]" | fromYaml }}
{{- if $archive.credentialChain }}
{{- $role = list "--credential-chain" }}
{{- else }}
{{- $_ := set $environment "envFrom" (list (dict "secretRef" (dict "name" $archive.existingSecret))) }}
{{- end }}
{{- end }}
{{- if and (without (include "winseal.components" . | fromJsonArray) "agent" "server") (not $server.readingKeys) }}
{{- fail (printf "witness and verify must read the servers: add reading_keys to the Secret %s, and set server.readingKeys" $server.existingSecret) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "winseal.labels" . | nindent 4 }}
spec:
  # Each agent goes to one pod by name.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "winseal.selector" . | nindent 4 }}
    app.kubernetes.io/component: server
  ports:
    - {name: ssh, port: 2222, targetPort: ssh}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "winseal.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ $server.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "winseal.selector" . | nindent 6 }}
      app.kubernetes.io/component: server
  template:
    metadata:
      {{- include "winseal.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "winseal.podSpec" $pod | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "winseal.selector" . | nindent 14 }}
              app.kubernetes.io/component: server
      {{- include "winseal.unprivilegedPod" $server.user | nindent 6 }}
      containers:
        - name: server
          {{- include "winseal.image" . | nindent 10 }}
          args:
            - serve
            - --listen={{ .Values.listenAddress }}:2222
            - --metrics={{ .Values.listenAddress }}:9478
            - --authorized-keys=/etc/winseal/authorized_keys
            - --dir=/data/store
            - --host-key=/etc/winseal/host_key
            {{- if $server.readingKeys }}
            - --reading-keys=/etc/winseal/reading_keys
            {{- end }}
            {{- with $server.quota }}
            - --quota={{ . }}
            {{- end }}
            {{- range $server.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: ssh, containerPort: 2222}
            - {name: metrics, containerPort: 9478}
          {{- include "winseal.probes" . | nindent 10 }}
          resources: {{ toJson $server.resources }}
          {{- include "winseal.unprivilegedContainer" . | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: keys, mountPath: /etc/winseal, readOnly: true}
        {{- /* They share the pod, since only one node can mount the volume. */}}
        {{- if $archive.enabled }}
        {{- $options := merge (dict "dir" "/data/store" "to" $prefix "retain" $archive.retain) $bucket }}
        {{- $job := dict "top" . "command" "archive" "port" 9479 "values" $archive "options" $options "args" $role }}
        - {{ include "winseal.job" $job | indent 10 | trim }}
          {{- toYaml $environment | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
        {{- end }}
        {{- if $prune.enabled }}
        {{- $_ := or $prune.olderThan $prune.maxSize (toString $prune.extraArgs | regexFind "--max-host-size") | required "give server.prune.olderThan or server.prune.maxSize" }}
        {{- $options := dict "dir" "/data/store" "host-key" "/etc/winseal/host_key" "only-archived" $prefix }}
        {{- $options = merge $options (dict "older-than" $prune.olderThan "max-size" $prune.maxSize "keep" $prune.keep) $bucket }}
        {{- $job := dict "top" . "command" "prune" "port" 9480 "values" $prune "options" $options "args" $role }}
        - {{ include "winseal.job" $job | indent 10 | trim }}
          {{- with $environment }}
          {{- toYaml . | nindent 10 }}
          {{- end }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: keys, mountPath: /etc/winseal, readOnly: true}
        {{- end }}
      volumes:
        - name: keys
          secret: {secretName: {{ quote $server.existingSecret }}, defaultMode: 288}
  {{- include "winseal.claim" $server.storage | nindent 2 }}
{{- end }}
