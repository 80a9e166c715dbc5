apiVersion: v1
kind: Pod
metadata:
  {{- include "fedfare.metadata" (list . "check") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  serviceAccountName: {{ include "fedfare.fullname" . }}-operator
  {{- include "fedfare.podSettings" . | nindent 2 }}
  containers:
    - name: check
      image: {{ quote .Values.images.control }}
      {{- include "fedfare.containerSettings" . | nindent 6 }}
      command: [python, -m, fedfare_operator.check]
      env:
        {{- include "fedfare.operatorEnv" . | nindent 8 }}
      resources: {{ toJson .Values.operator.resources }}
