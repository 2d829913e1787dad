# Made by `python -m helm.generate` from services/operator/fnplane_operator.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: nvcfbackends.nvcf.nvidia.io}
spec:
  group: nvcf.nvidia.io
  scope: Namespaced
  names: {kind: NVCFBackend, plural: nvcfbackends, singular: nvcfbackend}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Version, type: string, jsonPath: .status.version}
        - {name: Health, type: string, jsonPath: .status.agentStatus}
        - {name: Message, type: string, jsonPath: .status.message}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: modelcachebindings.nvcf.nvidia.io}
spec:
  group: nvcf.nvidia.io
  scope: Namespaced
  names: {kind: ModelCacheBinding, plural: modelcachebindings, singular: modelcachebinding}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Class, type: string, jsonPath: .spec.storageClassName}
        - {name: Provisioner, type: string, jsonPath: .spec.provisioner}
        - {name: Size, type: string, jsonPath: .spec.size}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
