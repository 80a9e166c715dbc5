{{- if not .Values.store.externalEndpoint }}
{{- $name := printf "%s-minio" (include "fedfare.fullname" .) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "fedfare.metadata" (list . "minio") | nindent 2 }}
spec:
  selector:
    {{- include "fedfare.selector" (list . "minio") | nindent 4 }}
  ports:
    - port: 9000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "fedfare.metadata" (list . "minio") | nindent 2 }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels:
      {{- include "fedfare.selector" (list . "minio") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "fedfare.labels" (list . "minio") | nindent 8 }}
      annotations:
        {{- include "fedfare.credentialsChecksum" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "fedfare.podSettings" . | nindent 6 }}
      containers:
        - name: minio
          image: {{ quote .Values.images.minio }}
          {{- include "fedfare.containerSettings" . | nindent 10 }}
          args: [server, /volume/objects, --quiet]
          env:
            - {name: HOME, value: /tmp}
            - {name: MINIO_UPDATE, value: "off"}
            - {name: MINIO_BROWSER, value: "off"}
            {{- include "fedfare.secretEnv" (list . "MINIO_ROOT_USER" "storeAccessKey") | nindent 12 }}
            {{- include "fedfare.secretEnv" (list . "MINIO_ROOT_PASSWORD" "storeSecretKey") | nindent 12 }}
            {{- if and .Values.billing.enabled .Values.billing.auditWebhook }}
            # Queued on the volume, one at a time, so that a restart of either side loses no event.
            - {name: MINIO_AUDIT_WEBHOOK_ENABLE_billing, value: "on"}
            - {name: MINIO_AUDIT_WEBHOOK_ENDPOINT_billing, value: "http://{{ include "fedfare.fullname" . }}-billing:8080/audit"}
            - {name: MINIO_AUDIT_WEBHOOK_QUEUE_DIR_billing, value: /volume/audit}
            - {name: MINIO_AUDIT_WEBHOOK_QUEUE_SIZE_billing, value: "1000000"}
            - {name: MINIO_AUDIT_WEBHOOK_BATCH_SIZE_billing, value: "1"}
            {{- include "fedfare.secretEnv" (list . "MINIO_AUDIT_WEBHOOK_AUTH_TOKEN_billing" "auditToken") | nindent 12 }}
            {{- end }}
          ports:
            - containerPort: 9000
          readinessProbe:
            httpGet: {path: /minio/health/ready, port: 9000}
            periodSeconds: 3
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /minio/health/live, port: 9000}
            periodSeconds: 30
            timeoutSeconds: 10
          resources: {{ toJson .Values.store.resources }}
          volumeMounts:
            - {name: volume, mountPath: /volume}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: volume}
      spec:
        {{- include "fedfare.claimSpec" .Values.store.storage | nindent 8 }}
{{- with .Values.store.proxyUsers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "fedfare.metadata" (list $ "minio") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["{{ $name }}:9000"]
    verbs: [get, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "fedfare.metadata" (list $ "minio") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ toJson . }}
{{- end }}
{{- end }}
