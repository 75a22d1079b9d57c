apiVersion: v1
kind: ServiceAccount
metadata:
  name: fabricbios-controller
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fabricbios-controller
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  # Of the rest, all but reading PersistentVolumes is for csi-provisioner.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fabricbios-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fabricbios-controller}
subjects:
  - {kind: ServiceAccount, name: fabricbios-controller, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fabricbios-controller
  namespace: {{ .Release.Namespace }}
rules:
  # RBAC cannot limit create to a name.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [fabricbios-ca], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [fabricbios-ca], verbs: [update]}
  # One ConfigMap records the provider of each volume.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fabricbios-controller
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fabricbios-controller}
subjects:
  - {kind: ServiceAccount, name: fabricbios-controller, namespace: {{ .Release.Namespace }}}
