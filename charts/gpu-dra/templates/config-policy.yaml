{{- if include "gpu-dra.checksConfigs" . }}
{{- $drivers := list (include "gpu-dra.gpus" . | empty | ternary "" "gpu.nvidia.com") (include "gpu-dra.domains" . | empty | ternary "" "compute-domain.nvidia.com") }}
{{- $rules := .Files.Get "files/configs.yaml" | fromYaml }}
{{ include "gpu-dra.policy" (list . "configs") }}
spec:
  # If the CEL fails, the plugin still checks the config.
  failurePolicy: Ignore
  matchConstraints:
    # A claim's or a template's spec never changes, so an old one can always be updated and deleted.
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims, resourceclaimtemplates], operations: [CREATE]}
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [deviceclasses], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: has-new-configs
      expression: request.operation == 'CREATE' || dyn(object).spec.?config != dyn(oldObject).spec.?config
  variables:
    - name: place
      expression: >-
        {'resourceclaims': 'spec.devices', 'resourceclaimtemplates': 'spec.spec.devices', 'deviceclasses': 'spec'}[request.resource.resource]
    - name: configs
      expression: >-
        [dyn(object).?spec.?devices.?config, dyn(object).?spec.?spec.?devices.?config, dyn(object).?spec.?config].filter(found,
        found.hasValue()).map(found, found.value())[?0].orValue([])
    - name: mistakes
      expression: |-
        variables.configs.transformList(index, config, [config.?opaque.?parameters.orValue(null)].map(p,
        {{- range $driver := compact $drivers }}
        {{- $kinds := get $rules $driver }}
        config.?opaque.?driver.orValue('') == '{{ $driver }}' ? (
        {{- range $kind, $rule := $kinds }}
        p.?kind.orValue(null) == '{{ $kind }}' ? {{- include "gpu-dra.mistakes" (list $rule "p" "parameters") | nindent 10 }} :
        {{- end }}
        ['parameters.kind must be {{ include "gpu-dra.oneOf" (without (keys $kinds | sortAlpha) "ComputeDomainDaemonConfig") }}']) :
        {{- end }}
        [])[0].map(mistake, variables.place + '.config[' + string(index) + '].opaque.' + mistake).join('. ')).filter(text, text != '').join('. ')
  validations:
    - expression: variables.mistakes == ''
      messageExpression: "variables.mistakes.size() > 1000 ? variables.mistakes.substring(0, 1000) + '...' : variables.mistakes"
      message: a config is invalid; `kubectl gpu-dra validate` names the field
      reason: Invalid
{{- end }}
