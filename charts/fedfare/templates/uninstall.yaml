{{- /* With the operator gone, nothing would stop the jobs' pods or take billing's finalizer off them. */}}
{{- define "fedfare.uninstallRules" -}}
- {apiGroups: [apps], resources: [deployments], verbs: [list, delete]}
- {apiGroups: [""], resources: [pods], verbs: [list, patch]}
{{- end }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- include "fedfare.serviceAccount" (dict "root" . "component" "uninstall" "annotations" $hook "rules" (include "fedfare.uninstallRules" .)) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "fedfare.metadata" (list . "uninstall") | nindent 2 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ include "fedfare.fullname" . }}-uninstall
      {{- include "fedfare.podSettings" . | nindent 6 }}
      containers:
        - name: uninstall
          image: {{ quote .Values.images.control }}
          {{- include "fedfare.containerSettings" . | nindent 10 }}
          command: [python, -m, fedfare_operator.uninstall, {{ quote .Values.watchNamespace }}]
          resources: {{ toJson .Values.operator.resources }}
