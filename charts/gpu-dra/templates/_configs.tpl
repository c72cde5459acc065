{{/* Not empty if bad configs are refused. The Go chart does that with a webhook. */}}
{{- define "gpu-dra.checksConfigs" -}}
{{- if or (.Values.webhook).enabled (and .Values.admissionPolicy.enabled (ne (toString .Values.admissionPolicy.checkConfigs) "false")) }}on{{ end }}
{{- end }}

{{/* Joins names as in `a, b or c`. */}}
{{- define "gpu-dra.oneOf" -}}
{{- $names := compact . }}
{{- with initial $names }}{{ join ", " . }} or {{ end }}{{ last $names }}
{{- end }}

{{/* What a rule of files/configs.yaml allows, in words. */}}
{{- define "gpu-dra.allowed" -}}
{{- if .oneOf }}{{ include "gpu-dra.oneOf" .oneOf }}
{{- else if .whole }}a whole number from {{ first .whole | int }} to {{ last .whole | int }}, without a unit or quotes
{{- else }}{{ .be | default "an object" }}
{{- end }}
{{- end }}

{{/* The CEL for the list of a value's mistakes. Takes the rule, the CEL for the value, and the value's path. */}}
{{- define "gpu-dra.mistakes" -}}
{{- $rule := index . 0 }}
{{- $value := index . 1 }}
{{- $path := index . 2 }}
{{- $wrong := printf "['%s must be %s']" $path (include "gpu-dra.allowed" $rule) }}
{{- if $rule.oneOf -}}
(type({{ $value }}) == string && {{ $value }} in {{ toJson $rule.oneOf }} ? [] : {{ $wrong }})
{{- else if $rule.whole -}}
((type({{ $value }}) == int || type({{ $value }}) == double) && double({{ $value }}) >= {{ first $rule.whole | int }}.0 && double({{ $value }}) <= {{ last $rule.whole | int }}.0 && double(int({{ $value }})) == double({{ $value }}) ? [] : {{ $wrong }})
{{- else if $rule.test -}}
({{ replace "VALUE" $value $rule.test }} ? [] : {{ $wrong }})
{{- else if $rule.entries -}}
{{- $entry := printf "%s[key]" $value -}}
(type({{ $value }}) != map ? {{ $wrong }} : {{ $value }}.filter(key, {{ $entry }} != null && !key.matches('{{ $rule.keys.pattern }}')).map(key,
'{{ $path }}.' + key + ' names no device; a key must be {{ $rule.keys.be }}') +
{{ $value }}.filter(key, {{ $entry }} != null && !({{ replace "VALUE" $entry $rule.entries.test }})).map(key,
'{{ $path }}.' + key + ' must be {{ $rule.entries.be }}'))
{{- else if $rule.fields -}}
{{- $names := keys $rule.fields | sortAlpha -}}
(type({{ $value }}) != map ? {{ if $rule.or }}{{ include "gpu-dra.mistakes" (list $rule.or $value $path) }}{{ else }}{{ $wrong }}{{ end }} :
{{ $value }}.filter(key, !(key in {{ toJson $names }}) && {{ $value }}[key] != null).map(key,
'{{ $path }}.' + key + ' is an unknown field; use {{ include "gpu-dra.oneOf" $names }}')
{{- range $name, $field := $rule.fields }}
{{- if $field }} +
({{ $value }}.?{{ $name }}.orValue(null) == null ? [{{ if $field.required }}'{{ $path }}.{{ $name }} is missing, but must be {{ include "gpu-dra.allowed" $field }}'{{ end }}] :
{{ include "gpu-dra.mistakes" (list $field (printf "%s.%s" $value $name) (printf "%s.%s" $path $name)) }})
{{- end }}
{{- end }}
{{- range $rule.also }} +
({{ replace "VALUE" $value .test }} ? [] : ['{{ $path }}{{ with .field }}.{{ . }}{{ end }} {{ .problem }}'])
{{- end }})
{{- else -}}
[]
{{- end }}
{{- end }}
