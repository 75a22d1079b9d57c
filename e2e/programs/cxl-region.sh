#!/bin/sh
# Makes a RAM region of a lab node's CXL device, with all of its space free.
set -e
[ -e /sys/bus/cxl/devices/region0 ] && exit
setpci -d ::0502 ECAP0023+c.w=0:4 # QEMU leaves Mem_Enable set across a reset, and Linux then refuses the device.
modprobe -a cxl_acpi cxl_pci cxl_mem dax_cxl device_dax
until cxl create-region -m -d decoder0.0 -t ram mem0; do sleep 1; done
echo 0 >/sys/bus/dax/devices/dax0.0/size
