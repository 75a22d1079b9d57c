// Drives a VF through VFIO, as DPDK would begin to, and reads its status register each
// second. With an argument, it creates that file after three readings.
#include <err.h>
#include <fcntl.h>
#include <glob.h>
#include <linux/vfio.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#define TRY(call) ({ long result = (long)(call); if (result == -1) err(1, #call); result; })

int main(int argc, char **argv)
{
	glob_t groups;
	if (glob("/dev/vfio/[0-9]*", 0, NULL, &groups) || groups.gl_pathc != 1)
		errx(1, "want exactly one group");
	int container = TRY(open("/dev/vfio/vfio", O_RDWR)), group = TRY(open(groups.gl_pathv[0], O_RDWR));
	TRY(ioctl(group, VFIO_GROUP_SET_CONTAINER, &container));
	TRY(ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU));
	int device = TRY(ioctl(group, VFIO_GROUP_GET_DEVICE_FD, getenv("PCIDEVICE_FABRICBIOS_IO_VFIO")));
	struct vfio_region_info bar = {.argsz = sizeof bar, .index = VFIO_PCI_BAR0_REGION_INDEX};
	TRY(ioctl(device, VFIO_DEVICE_GET_REGION_INFO, &bar));
	volatile uint32_t *registers = (void *)TRY(mmap(NULL, 4096, PROT_READ, MAP_SHARED, device, bar.offset));
	setlinebuf(stdout);
	for (int round = 1;; round++) {
		uint32_t status = registers[2];
		printf("%s %d: status %#x\n", status && ~status ? "ok" : "FAILED", round, status);
		if (argc > 1 && round == 3)
			TRY(creat(argv[1], 0600));
		sleep(1);
	}
}
