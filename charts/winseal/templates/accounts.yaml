{{- $isOpenShift := .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- if kindIs "bool" .Values.openShift }}
{{- $isOpenShift = .Values.openShift }}
{{- end }}
{{- $constraints := dict }}
{{- range include "winseal.components" . | fromJsonArray }}
{{- /* The default constraints would refuse a fixed user. */}}
{{- $_ := set $constraints . (eq . "agent" | ternary (include "winseal.clusterWideName" $) "nonroot-v2") }}
{{- end }}
{{- range $component, $constraint := $constraints }}
{{- $name := printf "%s-%s" (include "winseal.fullname" $) $component }}
{{- if not (get $.Values $component).serviceAccountName }}
---
# No pod gets its token. It is there for policies to name.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "winseal.labels" $ | nindent 4 }}
automountServiceAccountToken: false
{{- end }}
{{- if $isOpenShift }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "winseal.labels" $ | nindent 4 }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [{{ quote $constraint }}]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "winseal.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "winseal.serviceAccountName" (dict "top" $ "component" $component) }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
{{- end }}
{{- if and $isOpenShift $constraints.agent }}
---
# What the agent's pod asks for, and no more.
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ $constraints.agent }}
  labels:
    {{- include "winseal.labels" . | nindent 4 }}
allowHostDirVolumePlugin: true
allowHostIPC: false
allowHostNetwork: false
allowHostPID: true
allowHostPorts: false
allowPrivilegeEscalation: false
allowPrivilegedContainer: false
allowedCapabilities:
  {{- include "winseal.capabilities" . | nindent 2 }}
requiredDropCapabilities: [ALL]
readOnlyRootFilesystem: true
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
seccompProfiles: [runtime/default]
volumes: [configMap, hostPath, secret]
{{- end }}
