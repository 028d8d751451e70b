{{- $agent := .Values.agent }}
{{- $resources := deepCopy $agent.resources }}
{{- if int $agent.gpus }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" (int $agent.gpus))) }}
{{- end }}
{{- with $agent.rdma.resource }}
{{- $resources = merge $resources (dict "limits" (dict . (int $agent.rdma.count))) }}
{{- end -}}
# Not a DaemonSet: `kubectl drain` passes over those, so their jobs would not be saved in time.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-agent
  labels: {{- include "ballast.agentLabels" . | nindent 4 }}
spec:
  replicas: {{ required "Set agent.nodes to the number of nodes that are to run an agent." $agent.nodes | int }}
  # A node has room for one, so the old pod goes first.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "ballast.agentLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ballast.agentLabels" . | nindent 8 }}
      annotations: {{ toJson $agent.podAnnotations }}
    spec:
      {{- include "ballast.pod" . | nindent 6 }}
      {{- if eq (toString $agent.hostNetwork) "true" }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      terminationGracePeriodSeconds: {{ int $agent.terminationGracePeriodSeconds }}
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      {{- with $agent.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "ballast.agentLabels" . | nindent 18 }}
      nodeSelector: {{ toJson $agent.nodeSelector }}
      tolerations: {{ toJson $agent.tolerations }}
      containers:
        - name: agent
          image: {{ include "ballast.repository" . }}:{{ $agent.imageTag | default .Values.image.tag | default .Chart.AppVersion }}
          args:
            - ballast-agent
            - --server={{ include "ballast.host" . }}:7470
            - --token-file=/etc/ballast/token
            - --ca-file=/etc/ballast/ca.crt
            # The node's name outlasts the pod's, so a drain does too.
            - --name=$(NODE_NAME)
            - --gpus={{ if int $agent.gpus }}all{{ else }}none{{ end }}
            - --cpu-slots={{ int $agent.cpuSlots }}
            - --ready-file=/run/ballast/ready
            - --scratch=/var/cache/ballast
            {{- with $agent.scratchSize }}
            - --scratch-size={{ . }}
            {{- end }}
            - --notice={{ int $agent.terminationGracePeriodSeconds }}s
            {{- if eq (toString $agent.allowCommands) "true" }}
            - --allow-commands
            {{- end }}
            {{- range $agent.flags }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- with $agent.driverFolder }}
            - {name: LD_LIBRARY_PATH, value: {{ quote . }}}
            {{- end }}
            {{- range $agent.env }}
            - {{ toJson . }}
            {{- end }}
          {{- if and .Values.storage.secret (eq (toString .Values.storage.agentsHaveKey) "true") }}
          envFrom: [{secretRef: {name: {{ .Values.storage.secret }} } }]
          {{- end }}
          # No liveness probe: an agent that has lost its server is still training.
          readinessProbe:
            exec: {command: [test, -e, /run/ballast/ready]}
            periodSeconds: 5
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]{{ if $agent.rdma.resource }}, add: [IPC_LOCK]{{ end }}}
          volumeMounts:
            - {name: storage, mountPath: /srv/ballast}
            - {name: scratch, mountPath: /var/cache/ballast}
            - {name: shm, mountPath: /dev/shm}
            - {name: run, mountPath: /run/ballast}
            - {name: credentials, mountPath: /etc/ballast, readOnly: true}
            {{- range $agent.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {{ include "ballast.storageVolume" . }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $agent.sharedMemory }}}
        - {name: run, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
        # Jobs can read this pod's files, so the server's key is left out.
        - name: credentials
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: {{ include "ballast.agentSecret" . }}
                  items: [{key: token, path: token}]
              - secret:
                  name: {{ include "ballast.tlsSecret" . }}
                  items: [{key: ca.crt, path: ca.crt}]
        {{- range $agent.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- if .Values.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-agent
  labels: {{- include "ballast.agentLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ballast.agentLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "ballast.agentLabels" . | nindent 14 }}
{{- end }}
