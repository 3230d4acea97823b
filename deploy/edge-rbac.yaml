# The account for `moorlb edge`. It needs nothing else of MoorLB in the cluster.
apiVersion: v1
kind: Namespace
metadata:
  name: moorlb-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorlb-edge
  namespace: moorlb-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorlb-edge
rules:
  - apiGroups: [""]
    resources: [services, nodes]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # Only for Services of class moorlb.io/edge, and not with --read-only.
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorlb-edge
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: moorlb-edge
subjects:
  - kind: ServiceAccount
    name: moorlb-edge
    namespace: moorlb-system
