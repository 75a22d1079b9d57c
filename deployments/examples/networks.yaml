# Networks for Multus. Change eth1 and the addresses to suit your nodes.
# host-local knows only its own node; with several, use a cluster-wide IPAM plugin.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: vf
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "vf",
      "type": "fabricbios",
      "pf": "eth1",
      "spoofchk": "on",
      "leaseTTL": "90s",
      "ipam": {"type": "host-local", "subnet": "10.78.0.0/24", "rangeStart": "10.78.0.50", "rangeEnd": "10.78.0.69"}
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
      "leaseTTL": "90s",
      "ipam": {"type": "host-local", "subnet": "10.78.0.0/24", "rangeStart": "10.78.0.70", "rangeEnd": "10.78.0.89"}
    }
