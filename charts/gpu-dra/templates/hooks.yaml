{{- /* Only where Helm talks to a cluster. `helm template` would print the Jobs, and `kubectl apply` would run them at once. */}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}
{{- $fullname := include "gpu-dra.fullname" . }}
{{- $namespace := include "gpu-dra.namespace" . }}
{{- $seconds := (.Values.uninstall).timeoutSeconds | default 120 | int }}

{{- $hooks := list (dict "name" "uninstall" "when" "pre-delete" "limit" (add $seconds 120)
  "arguments" (list $fullname (toString $seconds) (include "gpu-dra.domains" . | empty | not | toString))
  "Role" (list
    (list "apps" "daemonsets" "get, patch" (printf "%s-kubelet-plugin" $fullname))
    (list "apps" "daemonsets" "delete" (printf "%s-mps" $fullname) (printf "%s-imex" $fullname))
    (list "apps" "deployments" "get, delete" (printf "%s-controller" $fullname))
    (list "" "pods" "list, watch"))
  "ClusterRole" (list
    (list "resource.k8s.io" "resourceclaims" "list")
    (list "resource.k8s.io" "resourceslices" "deletecollection")
    (list "events.k8s.io" "events" "create"))) }}
{{- $uninstall := first $hooks }}
{{- if include "gpu-dra.domainPlugin" . }}
{{- $_ := set $uninstall "Role" (append $uninstall.Role (list "" "configmaps" "get, deletecollection")) }}
{{- end }}
{{- if include "gpu-dra.domains" . }}
{{- $_ := set $uninstall "ClusterRole" (concat $uninstall.ClusterRole (list
  (list "resource.nvidia.com" "computedomains" "list, patch")
  (list "resource.k8s.io" "resourceclaimtemplates" "list, patch")
  (list "resource.k8s.io" "deviceclasses" "get, delete" "compute-domain-default-channel.nvidia.com"))) }}
{{- end }}
{{- if include "gpu-dra.shares" . }}
{{- $hooks = append $hooks (dict "name" "check-shares" "when" "pre-install,pre-upgrade" "limit" 240 "arguments" list
  "Role" (list (list "resource.k8s.io" "resourceclaimtemplates" "create"))) }}
{{- end }}

{{- range $hook := $hooks }}
{{- $name := printf "%s-%s" $fullname $hook.name }}
{{- $first := dict "helm.sh/hook" $hook.when "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "gpu-dra.labels" $ | nindent 4 }}
  annotations: {{- toYaml $first | nindent 4 }}
{{- $role := dict "name" $name "account" $name "annotations" $first }}
{{- include "gpu-dra.role" (list $ (merge (dict "kind" "Role" "namespace" $namespace "rules" $hook.Role) $role)) }}
{{- with $hook.ClusterRole }}
{{- include "gpu-dra.role" (list $ (merge (dict "kind" "ClusterRole" "rules" .) $role)) }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "gpu-dra.labels" $ | nindent 4 }}
  annotations:
    helm.sh/hook: {{ $hook.when }}
    # A failed one stays for its log, which Helm prints only from 3.18 on.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ $hook.limit }}
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      {{- $placement := pick $.Values.controller "nodeSelector" "affinity" }}
      {{- $_ := set $placement "tolerations" (concat ($.Values.controller.tolerations | default list) ($.Values.kubeletPlugin.tolerations | default list)) }}
      {{- include "gpu-dra.podSettings" (list $ $placement) | trim | nindent 6 }}
      containers:
        - name: hook
          image: {{ include "gpu-dra.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: {{ concat (list "helm-hook" $hook.name) $hook.arguments | toJson }}
          {{- include "gpu-dra.unprivileged" $ | nindent 10 }}
          {{- include "gpu-dra.resources" (list $.Values.controller.resources "10m" "64Mi") | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
{{- end }}
