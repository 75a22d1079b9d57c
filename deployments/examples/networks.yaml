# Networks for Multus. Change eth1 and the addresses to suit your nodes.
# host-local knows only its own node; with several, use a cluster-wide IPAM plugin.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: vf
  # A pool in the provider's vfPools. The pod must also request one.
  annotations: {k8s.v1.cni.cncf.io/resourceName: fabricbios.io/vf}
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "vf",
      "type": "fabricbios",
      "spoofchk": "on",
      "leaseTTL": "90s",
      "ipam": {"type": "host-local", "subnet": "10.78.0.0/24", "rangeStart": "10.78.0.50", "rangeEnd": "10.78.0.69"}
    }
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: vfio
  # A pool with "use: vfio".
  annotations: {k8s.v1.cni.cncf.io/resourceName: fabricbios.io/vfio}
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "vfio",
      "type": "fabricbios",
      "vlan": 7,
      "spoofchk": "on",
      "leaseTTL": "90s"
    }
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: any-vf
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "any-vf",
      "type": "fabricbios",
      "pf": "eth1",
      "spoofchk": "on",
      "leaseTTL": "90s",
      "ipam": {"type": "host-local", "subnet": "10.78.0.0/24", "rangeStart": "10.78.0.30", "rangeEnd": "10.78.0.49"}
    }
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: macvlan
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "macvlan",
      "type": "fabricbios",
      "master": "eth1",
      "capabilities": {"bandwidth": true},
      "leaseTTL": "90s",
      "ipam": {"type": "host-local", "subnet": "10.78.0.0/24", "rangeStart": "10.78.0.70", "rangeEnd": "10.78.0.89"}
    }
