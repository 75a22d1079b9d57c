# A pod that pings through a leased VF each second. It needs Multus and networks.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vf-example
spec:
  selector:
    matchLabels: {app: vf-example}
  template:
    metadata:
      labels: {app: vf-example}
      annotations: {k8s.v1.cni.cncf.io/networks: any-vf}
    spec:
      containers:
        - name: pinger
          image: docker.io/library/busybox:1.37
          env:
            - {name: PEER, value: 10.78.0.12}
          command:
            - sh
            - -c
            - |
              trap exit TERM
              while sleep 1; do
                n=$((n + 1))
                if why=$(ping -q -c 1 -W 10 "$PEER" 2>&1); then
                  echo "ok $n: $PEER answered"
                else
                  echo "FAILED $n:" $why
                fi
              done
