// Registers the start of a DAX device for RDMA, and leaves that to a child, whose
// VmPin does not show it.
#include <err.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	if (argc != 2)
		errx(2, "usage: pin DEVICE");
	void *memory = mmap(NULL, 2 << 20, PROT_READ | PROT_WRITE, MAP_SHARED, open(argv[1], O_RDWR), 0);
	struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
	if (memory == MAP_FAILED || !ibv_reg_mr(pd, memory, 4096, IBV_ACCESS_LOCAL_WRITE) || daemon(1, 1))
		err(1, "pin %s", argv[1]);
	for (setlinebuf(stdout);; sleep(1))
		puts("ok: pinned");
}
