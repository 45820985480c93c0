{{- if .Values.disruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tierserve.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow # a pod that cannot start must not hold up its node
  selector:
    matchLabels:
      {{- include "tierserve.serverLabels" . | nindent 6 }}
{{- end }}
