{{- if not .Values.server.tokenSecret }}
{{- $name := include "ballast.adminSecret" . }}
{{- $old := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "ballast.labels" . | nindent 4 }}
  # The database outlives an uninstall, so its token does too.
  annotations: {helm.sh/resource-policy: keep}
data:
  token: {{ dig "data" "token" (randAlphaNum 64 | b64enc) $old }}
{{- end }}
{{- if not .Values.tls.secret }}
{{- $name := include "ballast.tlsSecret" . }}
{{- $old := lookup "v1" "Secret" .Release.Namespace $name }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  labels: {{- include "ballast.labels" . | nindent 4 }}
data:
  {{- if $old }}
  {{- toYaml $old.data | nindent 2 }}
  {{- else }}
  {{- $ca := genCA "Ballast CA" 3650 }}
  {{- /* localhost is for kubectl exec and port-forward. */}}
  {{- $names := concat (list (include "ballast.host" .) "localhost") .Values.tls.extraNames }}
  {{- $server := genSignedCert "ballast-server" nil $names 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $server.Cert }}
  tls.key: {{ b64enc $server.Key }}
  {{- end }}
{{- end }}
