{{- $classes := list }}
{{- range include "winseal.components" . | fromJsonArray }}
{{- $classes = append $classes (get $.Values .).priorityClassName }}
{{- end }}
{{- if has "auto" $classes }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "winseal.clusterWideName" . }}
  labels:
    {{- include "winseal.labels" . | nindent 4 }}
description: winseal's agents are scheduled first and evicted last, but never displace another pod.
# The highest that is not the system's own.
value: 1000000000
preemptionPolicy: Never
{{- end }}
{{- if and (ne .Release.Namespace "kube-system") (or (has "system-node-critical" $classes) (has "system-cluster-critical" $classes)) }}
---
# GKE admits pods of these classes only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "winseal.fullname" . }}-critical
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "winseal.labels" . | nindent 4 }}
spec:
  hard:
    pods: 1G
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
