{{- if .Values.autoscaling.enabled -}}
{{- $scaling := .Values.autoscaling -}}
{{- $series := include "tierserve.series" . -}}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas must not be above autoscaling.maxReplicas" }}
{{- end -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "tierserve.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "tierserve.name" . }}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Degradation jumps from nothing to most tokens, and says little of how many replicas would end it.
        scaleUp:
          policies:
            - {type: Percent, value: 50, periodSeconds: 60}
            - {type: Pods, value: 1, periodSeconds: 60}
        scaleDown:
          stabilizationWindowSeconds: {{ $scaling.scaleDownSeconds }}
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  # Tiers absorb overload, so the queue can stay empty while quality is low: hence the first trigger.
  # It reads zero once there are enough replicas, and then the last keeps them for as long as they are busy.
  triggers:
    {{- range list
      (list "degraded-tokens" "sum(rate(tierserve_degraded_tokens_total{%s}[1m]))" $scaling.degradedTokensPerSecond)
      (list "requests-waiting" "sum(avg_over_time(tierserve_requests_waiting{%s}[1m]))" $scaling.requestsWaiting)
      (list "requests-running" "sum(avg_over_time(tierserve_requests_running{%s}[1m]))" $scaling.requestsRunning)
    }}
    - type: prometheus
      name: {{ index . 0 }}
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling.prometheus must be the URL of your Prometheus" $scaling.prometheus | quote }}
        query: {{ printf (index . 1) $series | quote }}
        threshold: {{ index . 2 | toJson | quote }}
        ignoreNullValues: "false" # lost metrics must hold the replicas, not read as no load
    {{- end }}
{{- end }}
