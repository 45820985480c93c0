{{- define "tierserve.trainerLabels" -}}
{{ include "tierserve.labels" . }}
app.kubernetes.io/component: trainer
{{- end }}

{{/* The Job's spec, with JOB_NAME standing for its name. */}}
{{- define "tierserve.trainingSpec" -}}
{{- $training := .Values.training -}}
{{- $service := print (include "tierserve.name" .) "-train" -}}
completionMode: Indexed
completions: {{ $training.nodes }}
parallelism: {{ $training.nodes }}
# One lost node fails the pods of all.
backoffLimit: {{ mul $training.retries $training.nodes }}
podReplacementPolicy: Failed # not while the old pod still writes its checkpoint
template:
  metadata:
    labels:
      {{- include "tierserve.trainerLabels" . | nindent 6 }}
  spec:
    {{- include "tierserve.pod" . | nindent 4 }}
    restartPolicy: Never
    subdomain: {{ $service }}
    terminationGracePeriodSeconds: {{ $training.checkpointSeconds }}
    containers:
      - name: trainer
        {{- include "tierserve.container" (dict "root" . "resources" $training.resources "gpus" $training.gpusPerNode) | nindent 8 }}
        command:
          - torchrun
          - --nnodes={{ $training.nodes }}
          - --nproc-per-node={{ max 1 $training.gpusPerNode }}
          - --node-rank=$(JOB_COMPLETION_INDEX)
          - --master-addr=JOB_NAME-0.{{ $service }}
          - --master-port=29500
          - --shutdown-timeout={{ $training.checkpointSeconds }}
          - --no-python
          - tierserve-train
          - run
        args:
          {{- range $training.args }}
          - {{ kindIs "string" . | ternary . (toJson .) | quote }}
          {{- end }}
        {{- include "tierserve.env" (dict "secrets" (dict "HF_TOKEN" .Values.model.hubToken) "env" .Values.env) | nindent 8 }}
        volumeMounts:
          - {name: tmp, mountPath: /tmp}
          - {name: cache, mountPath: /cache}
          - {name: shm, mountPath: /dev/shm}
          - {name: data, mountPath: /data}
    volumes:
      - {name: tmp, emptyDir: {}}
      - {name: cache, emptyDir: {}}
      - {name: shm, emptyDir: {medium: Memory}} # NCCL needs more than a container's 64 MB
      - name: data
        {{- toYaml $training.volume | nindent 8 }}
{{- end }}

{{- if .Values.training.enabled }}
{{- if not (and .Values.training.args .Values.training.volume) }}
{{- fail "training needs training.args, with --data and --out under /data, and a training.volume to mount there" }}
{{- end }}
{{- $service := print (include "tierserve.name" .) "-train" }}
{{- $spec := include "tierserve.trainingSpec" . }}
{{- /* A Job cannot be edited. Named after its spec, it is replaced when that changes, and the run resumes. */}}
{{- $job := print $service "-" (sha256sum $spec | trunc 6) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $job }}
  labels:
    {{- include "tierserve.trainerLabels" . | nindent 4 }}
spec:
  {{- replace "JOB_NAME" $job $spec | nindent 2 }}
---
# Gives each pod a DNS name, by which the others find the first.
apiVersion: v1
kind: Service
metadata:
  name: {{ $service }}
  labels:
    {{- include "tierserve.trainerLabels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "tierserve.trainerLabels" . | nindent 4 }}
{{- end }}
