apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-server
  labels: {{- include "ballast.serverLabels" . | nindent 4 }}
spec:
  type: {{ .Values.server.serviceType }}
  selector: {{- include "ballast.serverLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
    - {name: https, port: 7471, targetPort: https}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-server
  labels: {{- include "ballast.serverLabels" . | nindent 4 }}
spec:
  # SQLite has one writer. Jobs train on while it is away.
  replicas: 1
  serviceName: {{ .Release.Name }}-server
  selector:
    matchLabels: {{- include "ballast.serverLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ballast.serverLabels" . | nindent 8 }}
    spec:
      {{- include "ballast.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.server.nodeSelector }}
      tolerations: {{ toJson .Values.server.tolerations }}
      containers:
        - name: server
          image: {{ include "ballast.repository" . }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          args:
            - ballast-server
            - --database=/var/lib/ballast/ballast.db
            - --storage={{ .Values.storage.bucket | default "/srv/ballast/jobs" }}
            - --listen=0.0.0.0:7470
            - --http=0.0.0.0:7471
            - --token-file=/etc/ballast/admin/token
            - --tls-cert=/etc/ballast/tls/tls.crt
            - --tls-key=/etc/ballast/tls/tls.key
            {{- range .Values.server.flags }}
            - {{ quote . }}
            {{- end }}
          # So that `kubectl exec ... -- ballast` is an admin's command line.
          env:
            - {name: BALLAST_SERVER, value: "{{ include "ballast.host" . }}:7470"}
            - {name: BALLAST_CA_FILE, value: /etc/ballast/tls/ca.crt}
            - name: BALLAST_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "ballast.adminSecret" . }}, key: token}
          {{- with .Values.storage.secret }}
          envFrom: [{secretRef: {name: {{ . }} } }]
          {{- end }}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: https, containerPort: 7471}
          # An upgrade first copies and migrates the database.
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.server.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: database, mountPath: /var/lib/ballast}
            - {name: storage, mountPath: /srv/ballast}
            - {name: tmp, mountPath: /tmp}
            - {name: admin, mountPath: /etc/ballast/admin, readOnly: true}
            - {name: tls, mountPath: /etc/ballast/tls, readOnly: true}
      volumes:
        - {{ include "ballast.storageVolume" . }}
        - {name: tmp, emptyDir: {}}
        - name: admin
          secret: {secretName: {{ include "ballast.adminSecret" . }}, defaultMode: 0440}
        - name: tls
          secret: {secretName: {{ include "ballast.tlsSecret" . }}, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata: {name: database}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.server.database.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.server.database.size }}}
