# A pod that shows its leased GPU. The image has no driver: that comes with the lease.
apiVersion: v1
kind: Pod
metadata:
  name: gpu-example
spec:
  restartPolicy: Never
  containers:
    - name: cuda
      image: debian:trixie-slim
      command: [sh, -c, "nvidia-smi && cat $FABRICBIOS_GPU_DIRS/binding.json"]
      resources:
        limits: {fabricbios.io/gpu: 1}
