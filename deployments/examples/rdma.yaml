# A pod that writes to leased memory on another node, and reads it back, each second.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rdma-example
spec:
  selector:
    matchLabels: {app: rdma-example}
  template:
    metadata:
      labels: {app: rdma-example}
    spec:
      containers:
        - name: client
          image: fabricbios:0.1.0
          command: [fabricbios-rdma-example]
          resources:
            limits: {fabricbios.io/rdma: 1}
