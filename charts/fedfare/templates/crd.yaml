{{- /* Not under crds/, which Helm never upgrades. */}}
{{- if .Values.crd.install }}
{{ .Files.Get "generated/crd.yaml" }}
{{- end }}
