{{- if .Values.server.enabled }}
{{- $server := .Values.server }}
{{- $name := printf "%s-server" (include "winseal.fullname" .) }}
{{- $pod := dict "top" . "component" "server" }}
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
      securityContext:
        runAsNonRoot: true
        runAsUser: {{ int $server.user }}
        runAsGroup: {{ int $server.user }}
        fsGroup: {{ int $server.user }}
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: keys, mountPath: /etc/winseal, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: {{ quote $server.existingSecret }}, defaultMode: 288}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $server.storage.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote $server.storage.size }}
{{- end }}
