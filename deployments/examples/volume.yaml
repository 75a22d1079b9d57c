# A pod that appends a numbered, synced record to a leased volume each second.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: volume-example
spec:
  storageClassName: fabricbios
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 64Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: volume-example
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: volume-example}
  template:
    metadata:
      labels: {app: volume-example}
    spec:
      containers:
        - name: writer
          image: docker.io/library/busybox:1.37
          command:
            - sh
            - -c
            - |
              trap exit TERM
              touch /data/records
              n=$(wc -l </data/records)
              echo "found $n records"
              while sleep 1; do
                n=$((n + 1))
                if why=$(echo $n | dd of=/data/records oflag=append conv=notrunc,fsync 2>&1); then
                  echo "ok $n: record synced"
                else
                  echo "FAILED $n:" $why
                fi
              done
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: volume-example}}
