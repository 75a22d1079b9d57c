#!/bin/sh
# Installs the double on a node, from the directory that this script is in, and loads it.
set -eu
cd "$(dirname "$0")"
lib=/usr/lib/x86_64-linux-gnu

for name in libcuda libnvidia-ml; do
  install $name.so $lib/$name.new
  mv $lib/$name.new $lib/$name.so.999.1
  ln -sf $name.so.999.1 $lib/$name.so.1
done
install nvidia-smi /usr/bin/

# Spare virtual terminals stand in, since a container may not open one unless it is given it.
mkdir -p /dev/nvidia-double
minor=50
for node in nvidia0 nvidia1 nvidia-uvm nvidiactl; do
  [ -e /dev/$node ] || mknod -m 666 /dev/$node c 4 $minor
  minor=$((minor + 1))
done
