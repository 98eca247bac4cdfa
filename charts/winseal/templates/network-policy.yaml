{{- if and .Values.server.enabled .Values.server.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "winseal.fullname" . }}-server
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "winseal.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "winseal.selector" . | nindent 6 }}
      app.kubernetes.io/component: server
  policyTypes: [Ingress, Egress]
  {{- /* Without an archive, the server only answers. */}}
  {{- if (.Values.server.archive | default dict).enabled }}
  egress: {{ .Values.server.networkPolicy.archiveEgress | default list | toJson }}
  {{- end }}
  ingress:
    - ports: [{port: ssh}]
      from:
        - podSelector:
            matchLabels:
              {{- include "winseal.selector" . | nindent 14 }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [agent, witness, verify]}
        {{- range .Values.server.networkPolicy.readersFrom }}
        - {{ toJson . }}
        {{- end }}
    {{- with .Values.server.networkPolicy.metricsFrom }}
    - ports: [{port: metrics}, {port: archive}, {port: prune}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
