{{- if .Values.inferencePool.enabled -}}
{{- $picker := .Values.inferencePool.endpointPicker -}}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "tierserve.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tierserve.serverLabels" . | nindent 6 }}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: {{ required "inferencePool.endpointPicker.service must name the picker's Service" $picker.service | quote }}
    port: {number: {{ $picker.port }}}
    failureMode: {{ $picker.failureMode }}
{{- end }}
