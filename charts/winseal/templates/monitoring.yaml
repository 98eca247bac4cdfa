{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "winseal.fullname" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "winseal.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "winseal.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        # So that an alert names the node, whichever pod is on it.
        - sourceLabels: [__meta_kubernetes_pod_container_name, __meta_kubernetes_pod_node_name]
          regex: agent;(.+)
          targetLabel: instance
    {{- range list "archive" "prune" "witness" "verify" }}
    - {port: {{ . }}, interval: {{ $.Values.podMonitor.interval }}}
    {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
{{- $group := .Files.Get "files/alerts.yaml" | fromYaml | dig "groups" list | first }}
{{- $rules := list }}
{{- range $group.rules }}
{{- if not (has .alert $.Values.prometheusRule.without) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "winseal.fullname" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "winseal.labels" . | nindent 4 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}
