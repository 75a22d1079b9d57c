// Soft-RoCE has no dma-buf. Preloaded, this registers the double's memfd by mapping it.
#include "double.h"

#include <infiniband/verbs.h>

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	void *start = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
	if (start == MAP_FAILED)
		return NULL;
	struct ibv_mr *mr = ibv_reg_mr_iova2(pd, start, length, iova, access);
	munmap(start, length); // The region has pinned the pages.
	return mr;
}
