#!/bin/bash
# Compiles the tenants, the C examples and the double of NVIDIA's driver into a directory.
set -euo pipefail
out=$1
cd "$(dirname "$0")"
mkdir -p "$out"
cc() { gcc -O2 -Wall -Werror -o "$out/$1" "${@:2}"; }

cc libnvidia-ml.so -shared -fPIC -Wl,-soname,libnvidia-ml.so.1 ../nvidia/nvml.c \
  -isystem "$(go list -f '{{.Dir}}' github.com/NVIDIA/go-nvml/pkg/nvml)"
cc libcuda.so -shared -fPIC -Wl,-soname,libcuda.so.1 ../nvidia/cuda.c
cc dmabuf.so -shared -fPIC ../nvidia/dmabuf.c -libverbs
cc tenant tenant.c "$out/libcuda.so"
cc vfio vfio.c
cc keep keep.c
cc pin pin.c -libverbs
cc rdma-example ../../deployments/examples/rdma.c -libverbs
cc cxl-example ../../deployments/examples/cxl.c
cp ../nvidia/{driver.sh,nvidia-smi} "$out/"
