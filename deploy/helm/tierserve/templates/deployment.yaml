{{- $model := .Values.model -}}
{{- $drain := .Values.drain -}}
{{- $sources := kindIs "slice" $model.source | ternary $model.source (list $model.source) | compact -}}
{{- range $sources }}
{{- if and (hasPrefix "/models" .) (not $model.volume) }}
{{- fail "model.source is under /models, so model.volume must say what to mount there" }}
{{- end }}
{{- end }}
{{- if and $model.volume (not $sources) }}
{{- fail "model.volume is set, so model.source must name the model's folder, such as /models/NAME" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tierserve.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }} # start-up, and the pull of a large image
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml .Values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels:
      {{- include "tierserve.serverLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tierserve.serverLabels" . | nindent 8 }}
        {{- if .Values.inferencePool.enabled }}
        llm-d.ai/engine-type: tierserve
        {{- end }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "tierserve.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $drain.delaySeconds $drain.timeoutSeconds 5 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "tierserve.serverLabels" . | nindent 14 }}
      containers:
        - name: server
          {{- $gpus := ternary 1 0 .Values.gpu.enabled }}
          {{- include "tierserve.container" (dict "root" . "resources" .Values.resources "gpus" $gpus) | nindent 10 }}
          args:
            - serve
            {{- range $sources }}
            - {{ quote . }}
            {{- end }}
            - --host=0.0.0.0
            - --port=8000
            - --device={{ ternary "cuda" "cpu" .Values.gpu.enabled }}
            - --drain-timeout={{ $drain.timeoutSeconds }}
            {{- range $flag, $value := .Values.flags }}
            - {{ print "--" $flag "=" (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
            {{- end }}
          {{- $secrets := dict "TIERSERVE_API_KEY" .Values.apiKey "HF_TOKEN" $model.hubToken }}
          {{- include "tierserve.env" (dict "secrets" $secrets "env" .Values.env) | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add .Values.startupSeconds 1) 2 }}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              sleep: {seconds: {{ $drain.delaySeconds }}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
            {{- if $model.volume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: cache
          {{- $model.cache | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- with $model.volume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
