# Made by `python -m helm.generate` from services/operator/fnplane_operator.
{apiVersion: v1, kind: ServiceAccount, metadata: {name: nvca-operator, namespace: nvca-operator}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: nvca, namespace: nvca-system}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: worker, namespace: nvcf-backend}
automountServiceAccountToken: false
---
# The pod that sweeps a full node's cache of bundles has this priority, which GKE allows only where a quota covers it.
apiVersion: v1
kind: ResourceQuota
metadata: {name: bundle-sweepers, namespace: nvcf-backend}
spec:
  hard: {pods: 10k}
  scopeSelector: {matchExpressions: [{scopeName: PriorityClass, operator: In, values: [system-node-critical]}]}
---
# The admission policy nvca-confinement limits this role's writes to the namespaces of the agent's instances.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nvca}
rules:
  - {apiGroups: [""], resources: [nodes, events], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services], verbs: [get]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch, create, patch, delete]}
  # A namespace that is being deleted loses its role bindings, and may still have pods on a lost node.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [rolebindings], verbs: [create, patch]}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [nvca-charts, nvca-chart-extras]
    verbs: [bind]
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
  - {nonResourceURLs: [/version, /openid/v1/jwks], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nvca}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nvca}
subjects: [{kind: ServiceAccount, name: nvca, namespace: nvca-system}]
---
# The agent binds this role and nvca-charts in each chart's namespace. Any ClusterRole with the label is aggregated
# here. No role in this file has the label: if both were deleted together, aggregation could recreate this one.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nvca-chart-extras}
aggregationRule: {clusterRoleSelectors: [{matchLabels: {fnplane/for-charts: "true"}}]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nvca-charts}
rules:
  - apiGroups: [""]
    resources: [configmaps, persistentvolumeclaims, resourcequotas, secrets, serviceaccounts, services]
    verbs: [create, patch]
  - {apiGroups: [""], resources: [pods], verbs: [get, create, patch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [get, create]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [get, create]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, create, patch, delete]}
  - {apiGroups: [resource.nvidia.com], resources: [computedomains], verbs: [create]}
  - {apiGroups: [scheduling.run.ai], resources: [podgroups], verbs: [get, create]}
  - apiGroups: [grove.io, scheduler.grove.io]
    resources: [podcliquesets, podcliques, podcliquescalinggroups, podgangs]
    verbs: [get, create]
---
# This is an admission policy because RBAC cannot grant access by a name prefix.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: nvca-confinement}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: ["", rbac.authorization.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [namespaces, pods, rolebindings]
  matchConditions:
    - name: ours
      expression: >-
        request.userInfo.username in
        ["system:serviceaccount:nvca-system:nvca", "system:serviceaccount:nvca-operator:nvca-operator"]
  variables:
    - name: home
      expression: 'request.resource.resource != "namespaces" ? namespaceObject : oldObject != null ? oldObject : object'
  validations:
    - expression: >-
        variables.home.metadata.name == "nvcf-backend" ? request.resource.resource == "pods" :
        variables.home.metadata.name.startsWith("sr-") &&
        has(variables.home.metadata.labels) && "fnplane/chart" in variables.home.metadata.labels
      message: fnplane changes only the namespaces of its instances.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: nvca-confinement}
spec: {policyName: nvca-confinement, validationActions: [Deny]}
---
# Isolation depends on these labels, and a controller could create pods from a template that the agent did not label.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: nvca-chart-pods}
spec:
  matchConstraints:
    namespaceSelector: {matchExpressions: [{key: fnplane/chart, operator: Exists}]}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}]
  validations:
    - expression: >-
        has(object.metadata.labels) && ["fnplane/chart", "fnplane/instance", "nca-id"].all(key,
        key in object.metadata.labels && object.metadata.labels[key] == namespaceObject.metadata.labels[key])
      message: A chart's pod must have the labels of its instance. Make it from a pod template in the chart.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: nvca-chart-pods}
spec: {policyName: nvca-chart-pods, validationActions: [Deny]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nvca, namespace: nvcf-backend}
rules:
  - {apiGroups: [nvcf.nvidia.io], resources: [modelcachebindings], verbs: [get, create, patch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [create, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, patch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, create, patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [create, patch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nvca, namespace: nvcf-backend}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nvca}
subjects: [{kind: ServiceAccount, name: nvca, namespace: nvca-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nvca-operator, namespace: nvca-operator}
rules:
  - {apiGroups: [nvcf.nvidia.io], resources: [nvcfbackends, nvcfbackends/status], verbs: [get, list, watch, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nvca-operator, namespace: nvca-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nvca-operator}
subjects: [{kind: ServiceAccount, name: nvca-operator, namespace: nvca-operator}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nvca-operator, namespace: nvca-system}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [services, configmaps], verbs: [get, create, patch, delete]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nvca-operator, namespace: nvca-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nvca-operator}
subjects: [{kind: ServiceAccount, name: nvca-operator, namespace: nvca-operator}]
---
# This role and its binding let the operator clean up after the agent.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nvca-operator}
rules:
  - {apiGroups: [""], resources: [namespaces, pods], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nvca-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nvca-operator}
subjects: [{kind: ServiceAccount, name: nvca-operator, namespace: nvca-operator}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nvca-operator, namespace: nvcf-backend}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, delete]}
  # These pods empty the nodes' caches of bundles.
  - {apiGroups: [""], resources: [pods], verbs: [get, create, patch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nvca-operator, namespace: nvcf-backend}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nvca-operator}
subjects: [{kind: ServiceAccount, name: nvca-operator, namespace: nvca-operator}]
