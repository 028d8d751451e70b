{{- if .Values.monitoring.enabled }}
{{- $labels := merge (include "ballast.labels" . | fromYaml) .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  # Gives job="ballast", which the alert for a dead server expects.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "ballast.serverLabels" . | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      interval: 15s
      authorization:
        credentials: {name: {{ include "ballast.metricsSecret" . }}, key: token}
      tlsConfig:
        serverName: {{ include "ballast.host" . }}
        ca:
          secret: {name: {{ include "ballast.tlsSecret" . }}, key: ca.crt}
      # The pod's address changes at each restart, and would start every series afresh.
      relabelings:
        - {action: replace, targetLabel: instance, replacement: "{{ include "ballast.host" . }}:7471"}
{{- with .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $.Release.Name }}
  labels: {{ toJson $labels }}
spec: {{- . | nindent 2 }}
{{- end }}
{{- end }}
