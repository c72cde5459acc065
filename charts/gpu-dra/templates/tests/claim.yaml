{{- if include "gpu-dra.gpus" . }}
{{- $name := printf "%s-test" (include "gpu-dra.fullname" .) }}
{{- /* Without the chart's labels, which would exempt the pod from enforcement. */}}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: {{ $name }}
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  annotations: {{- merge (dict "helm.sh/hook-weight" "-1") $hook | toYaml | nindent 4 }}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: {{ quote .Values.test.deviceClassName }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  annotations: {{- toYaml $hook | nindent 4 }}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- /* No priority, so that it displaces no workload. */}}
  {{- include "gpu-dra.podSettings" (list . (pick .Values.kubeletPlugin "nodeSelector" "tolerations")) | trim | nindent 2 }}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: {{ $name }}}
  containers:
    - name: nvidia-smi
      image: {{ .Values.test.image | default (include "gpu-dra.image" .) | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      # The image has neither this program nor its library: the claim brings them.
      command: [nvidia-smi, -L]
      resources:
        claims: [{name: gpu}]
      securityContext:
        runAsNonRoot: true
        {{- if not (include "gpu-dra.openShift" .) }}
        runAsUser: 65532
        {{- end }}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
