# All that `nightly` needs to run checks in a namespace:  kubectl apply --namespace ci --filename role.yml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nightly
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nightly-checks
rules:
  - { apiGroups: [batch], resources: [jobs], verbs: [create, list, delete] }
  # A benchmark's pod is patched from one image to the other, so that both get the same GPUs.
  - { apiGroups: [""], resources: [pods], verbs: [get, list, patch] }
  # Files, secrets and logs travel through `kubectl exec`.
  - { apiGroups: [""], resources: [pods/exec], verbs: [create] }
  # Only an event says why a Job gets no pod, as when a quota is spent.
  - { apiGroups: [""], resources: [events], verbs: [list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nightly-checks
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: nightly-checks }
subjects:
  - { kind: ServiceAccount, name: nightly }
