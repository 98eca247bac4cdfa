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
  # No egress: the server only answers.
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: ssh}]
      from:
        - podSelector:
            matchLabels:
              {{- include "winseal.selector" . | nindent 14 }}
              app.kubernetes.io/component: agent
    {{- with .Values.server.networkPolicy.metricsFrom }}
    - ports: [{port: metrics}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
