apiVersion: v2
name: fabricbios
description: Leased NVMe-oF volumes, SR-IOV VFs and RDMA memory that can be taken back
type: application
version: 0.1.0
appVersion: 0.1.0
# Enrolment needs the node's name in service-account tokens.
kubeVersion: ">=1.30.0-0"
