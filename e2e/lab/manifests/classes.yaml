apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: fabricbios-keep}
provisioner: nvmeof.fabricbios.io
parameters: {pool: n2/default, leaseTTL: 60s, onLoss: keep}
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: vf}
handler: vf
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: vf-keep}
handler: vf-keep
