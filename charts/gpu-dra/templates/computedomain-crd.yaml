{{- /* A CRD that another release or tool has made is left to that one. */}}
{{- $name := "computedomains.resource.nvidia.com" }}
{{- if include "gpu-dra.domains" . }}
{{- $existing := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name }}
{{- $owner := dig "metadata" "annotations" dict $existing }}
{{- $isOurs := and (eq (get $owner "meta.helm.sh/release-name") .Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") .Release.Namespace) }}
{{- if or (not $existing) $isOurs -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $name }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
  # Deleting the CRD would delete every ComputeDomain.
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec:
  group: resource.nvidia.com
  scope: Namespaced
  names: {kind: ComputeDomain, listKind: ComputeDomainList, plural: computedomains, singular: computedomain}
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Status, type: string, jsonPath: .status.status}
        - {name: Channel, type: string, jsonPath: '.metadata.annotations.gpu\.nvidia\.com/imex-channel'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Reason, type: string, jsonPath: '.metadata.annotations.gpu\.nvidia\.com/not-ready'}
      schema:
        openAPIV3Schema:
          type: object
          description: A group of pods that may share GPU memory across the nodes of an NVLink fabric.
          properties:
            spec:
              type: object
              required: [channel]
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: a ComputeDomain's spec cannot be changed; create another one}
              properties:
                numNodes:
                  type: integer
                  minimum: 0
                  default: 0
                  description: The status is NotReady while fewer nodes have a claim. No pod waits for that.
                channel:
                  type: object
                  required: [resourceClaimTemplate]
                  properties:
                    allocationMode:
                      type: string
                      enum: [All, Single]
                      default: Single
                      description: Single gives pods the domain's own IMEX channel. All gives every channel, if the administrator allows it.
                    resourceClaimTemplate:
                      type: object
                      required: [name]
                      properties:
                        name: {type: string, description: The name of the ResourceClaimTemplate to make for the domain's pods.}
            status:
              type: object
              required: [status]
              properties:
                status: {type: string, enum: [Ready, NotReady], default: NotReady}
                nodes:
                  type: array
                  description: The nodes that have a claim for the domain.
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name, ipAddress, cliqueID]
                    properties:
                      name: {type: string}
                      ipAddress: {type: string, description: The address of the node's nvidia-imex.}
                      cliqueID: {type: string}
                      index: {type: integer, description: "The node's slot in its clique, or -1."}
                      status: {type: string, enum: [Ready, NotReady], default: NotReady}
{{- end }}
{{- end }}
