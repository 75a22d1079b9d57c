# The API server logs each write of the chart's pods.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: Metadata
    userGroups: ["system:serviceaccounts:fabricbios"]
    verbs: [create, update, patch, delete, deletecollection]
