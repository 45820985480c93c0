{{/* The name of the release's objects, with room left for the training Job's suffixes. */}}
{{- define "tierserve.name" -}}
{{- $name := contains "tierserve" .Release.Name | ternary .Release.Name (print .Release.Name "-tierserve") -}}
{{- if gt (len $name) 40 -}}
{{- $name = print (trunc 33 $name) "-" (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "tierserve.labels" -}}
app.kubernetes.io/name: tierserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tierserve.serverLabels" -}}
{{ include "tierserve.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "tierserve.metadata" -}}
name: {{ include "tierserve.name" . }}
labels:
  {{- include "tierserve.serverLabels" . | nindent 2 }}
{{- end }}

{{/* The PromQL matchers for this release. The Prometheus Operator names a job after its Service. */}}
{{- define "tierserve.series" -}}
namespace="{{ .Release.Namespace }}",job="{{ include "tierserve.name" . }}"
{{- end }}

{{/* What the pods of the server and of the trainer have in common. */}}
{{- define "tierserve.pod" -}}
automountServiceAccountToken: false
# A Service called tierserve would otherwise set TIERSERVE_PORT to a URL.
enableServiceLinks: false
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- range $field, $value := pick .Values "affinity" "nodeSelector" "runtimeClassName" "serviceAccountName" "tolerations" }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* What their containers have in common. Takes `root`, `resources` and `gpus`. */}}
{{- define "tierserve.container" -}}
{{- $values := .root.Values -}}
{{- $tag := $values.image.tag | default (print .root.Chart.AppVersion (empty .gpus | ternary "-cpu" "-cuda")) -}}
{{- $resources := deepCopy .resources -}}
{{- if .gpus }}{{ $resources = merge $resources (dict "limits" (dict $values.gpu.resource .gpus)) }}{{ end -}}
image: {{ print $values.image.repository ":" $tag | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources:
  {{- toYaml $resources | nindent 2 }}
{{- end }}

{{/* A container's `env`. Takes `secrets`, which maps variables to a {secret, key}, and `env`. */}}
{{- define "tierserve.env" -}}
{{- $env := list -}}
{{- range $name, $from := .secrets -}}
{{- if $from.secret -}}
{{- $ref := dict "name" $from.secret "key" $from.key -}}
{{- $env = append $env (dict "name" $name "valueFrom" (dict "secretKeyRef" $ref)) -}}
{{- end -}}
{{- end -}}
{{- dict "env" (concat $env .env | default list) | toYaml -}}
{{- end }}
