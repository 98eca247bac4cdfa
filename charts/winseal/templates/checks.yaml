{{- /* The witness and the verifier. Each reads the servers over SSH. */}}
{{- range $component := without (include "winseal.components" . | fromJsonArray) "agent" "server" }}
{{- $values := get $.Values $component }}
{{- $isWitness := eq $component "witness" }}
{{- $name := printf "%s-%s" (include "winseal.fullname" $) $component }}
{{- $pod := dict "top" $ "component" $component }}
{{- $args := include "winseal.remotes" $ | fromJsonArray }}
{{- if not $args }}
{{- fail (printf "%s reads from servers; give remotes or server.enabled" $component) }}
{{- end }}
{{- $options := dict "ssh-key" "/etc/winseal/ssh_key" "known-hosts" "/etc/winseal/known_hosts" "server-key" "/etc/winseal/server_keys" }}
{{- if $isWitness }}
{{- $options = merge $options (dict "checkpoint" "/data/checkpoint" "tsa" $values.tsa) }}
{{- else }}
{{- $options = merge $options (dict "key" "/etc/winseal/auditor.key" "since" $values.since "max-gap" $values.maxGap "acks" "/acks/acks.jsonl") }}
{{- $args = append $args "--live" }}
---
# Each round reads it anew.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "winseal.labels" $ | nindent 4 }}
data:
  acks.jsonl: {{ $values.acks | default "" | toJson }}
{{- end }}
{{- $job := include "winseal.job" (dict "top" $ "command" $component "port" 9479 "values" $values "options" $options "args" $args) }}
---
apiVersion: apps/v1
kind: {{ ternary "StatefulSet" "Deployment" $isWitness }}
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "winseal.labels" $ | nindent 4 }}
spec:
  replicas: 1
  {{- if $isWitness }}
  serviceName: {{ $name }}
  # So that a mended pod replaces one that cannot start.
  podManagementPolicy: Parallel
  {{- include "winseal.claim" $values.storage | nindent 2 }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "winseal.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
  template:
    metadata:
      {{- include "winseal.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "winseal.podSpec" $pod | nindent 6 }}
      {{- include "winseal.unprivilegedPod" $values.user | nindent 6 }}
      containers:
        - {{ $job | indent 10 | trim }}
          volumeMounts:
            - {name: keys, mountPath: /etc/winseal, readOnly: true}
            {{- if $isWitness }}
            - {name: data, mountPath: /data}
            {{- else }}
            - {name: acks, mountPath: /acks, readOnly: true}
            {{- end }}
      volumes:
        - name: keys
          secret: {secretName: {{ quote $values.existingSecret }}, defaultMode: 288}
        {{- if not $isWitness }}
        - name: acks
          configMap: {name: {{ $name }}}
        {{- end }}
{{- end }}
