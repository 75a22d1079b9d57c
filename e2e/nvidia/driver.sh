#!/bin/sh
# Installs the double on a node from the directory that this script is in, or loads it.
set -eu
cd "$(dirname "$0")"
lib=/usr/lib/x86_64-linux-gnu

case $1 in
  install)
    for name in libnvidia-ml libcuda; do
      [ -e $lib/$name.so.1 ] || cp $name.so $lib/$name.so.999.1
      ln -sf $name.so.999.1 $lib/$name.so.1
    done
    install -D -t /opt/tests tenant dmabuf.so
    install nvidia-smi /usr/bin/
    ;;
  load)
    # Spare virtual terminals stand in, since a container may not open one unless it is given it.
    mkdir -p /dev/nvidia-double
    minor=50
    for node in nvidia0 nvidia1 nvidia-uvm nvidiactl; do
      [ -e /dev/$node ] || mknod -m 666 /dev/$node c 4 $minor
      minor=$((minor + 1))
    done
    ;;
esac
