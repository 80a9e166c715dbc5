{{- if not .Values.redis.externalURL }}
apiVersion: v1
kind: Service
metadata:
  {{- include "fedfare.metadata" (list . "redis") | nindent 2 }}
spec:
  selector:
    {{- include "fedfare.selector" (list . "redis") | nindent 4 }}
  ports:
    - port: 6379
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "fedfare.metadata" (list . "redis") | nindent 2 }}
spec:
  serviceName: {{ include "fedfare.fullname" . }}-redis
  selector:
    matchLabels:
      {{- include "fedfare.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "fedfare.labels" (list . "redis") | nindent 8 }}
      annotations:
        {{- include "fedfare.credentialsChecksum" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "fedfare.podSettings" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.images.redis }}
          {{- include "fedfare.containerSettings" . | nindent 10 }}
          # Jobs survive a wipe, so a snapshot a minute is enough, and a full disk must not stop them.
          args: [--requirepass, $(PASSWORD), --dir, /volume, --save, "60", "1",
                 --stop-writes-on-bgsave-error, "no", --maxmemory-policy, noeviction]
          env:
            {{- include "fedfare.secretEnv" (list . "PASSWORD" "redisPassword") | nindent 12 }}
          ports:
            - containerPort: 6379
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 3
          resources: {{ toJson .Values.redis.resources }}
          volumeMounts:
            - {name: volume, mountPath: /volume}
  volumeClaimTemplates:
    - metadata: {name: volume}
      spec:
        {{- include "fedfare.claimSpec" .Values.redis.storage | nindent 8 }}
{{- end }}
