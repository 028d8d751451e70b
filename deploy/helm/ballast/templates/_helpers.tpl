{{- define "ballast.labels" -}}
app.kubernetes.io/name: ballast
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ballast.serverLabels" -}}
{{ include "ballast.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "ballast.agentLabels" -}}
{{ include "ballast.labels" . }}
app.kubernetes.io/component: agent
{{- end }}

{{- define "ballast.host" -}}
{{ .Release.Name }}-server.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "ballast.repository" -}}
{{ required "Set image.repository to where you pushed the image of deploy/Dockerfile." .Values.image.repository }}
{{- end }}

{{- define "ballast.storageVolume" -}}
{{- if .Values.storage.claim -}}
{name: storage, persistentVolumeClaim: {claimName: {{ quote .Values.storage.claim }} } }
{{- else if .Values.storage.bucket -}}
{name: storage, emptyDir: {}}
{{- else -}}
{{ fail "Set storage.bucket to s3://BUCKET/PREFIX, or storage.claim to a ReadWriteMany claim, for the jobs' folders." }}
{{- end }}
{{- end }}

{{- define "ballast.tlsSecret" -}}
{{ .Values.tls.secret | default (print .Release.Name "-tls") }}
{{- end }}

{{- define "ballast.adminSecret" -}}
{{ .Values.server.tokenSecret | default (print .Release.Name "-admin-token") }}
{{- end }}

{{- define "ballast.agentSecret" -}}
{{ .Values.agent.tokenSecret | default (print .Release.Name "-agent-token") }}
{{- end }}

{{- define "ballast.metricsSecret" -}}
{{ .Values.monitoring.tokenSecret | default (print .Release.Name "-metrics-token") }}
{{- end }}

{{- define "ballast.pod" -}}
automountServiceAccountToken: false
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ . }}
{{- end }}
# A release named ballast would fill the environment with BALLAST_SERVER_* variables.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ int .Values.userId }}
  runAsGroup: {{ int .Values.userId }}
  fsGroup: {{ int .Values.userId }}
  # Or every start would walk all the checkpoints.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}
