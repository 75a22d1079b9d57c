// The part of the CUDA driver API that package compute calls. It runs that package's
// kernel on the CPU, and computes wrongly while CONTROL/broken exists.
#include "double.h"

#include <stdint.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_FOUND = 500 };

#define BUFFERS 64
static struct buffer {
	void *start;
	size_t size;
	int fd;
} buffers[BUFFERS];

// A context is its GPU's index and one.
static __thread uintptr_t current;

static struct buffer *find(uint64_t address)
{
	for (int i = 0; i < BUFFERS; i++)
		if (buffers[i].start == (void *)address)
			return &buffers[i];
	return NULL;
}

static int fits(uint64_t address, size_t size)
{
	struct buffer *b = find(address);
	return !current ? INVALID_CONTEXT : b && size <= b->size ? SUCCESS : INVALID_VALUE;
}

int cuInit(unsigned flags) { return access("/dev/nvidiactl", R_OK | W_OK) ? NO_DEVICE : SUCCESS; }

int cuGetErrorName(int error, const char **name)
{
	*name = error == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_UNKNOWN";
	return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal)
{
	const char *visible = getenv("CUDA_VISIBLE_DEVICES");
	if (visible)
		return sscanf(visible, UUID, device) == 1 ? SUCCESS : INVALID_DEVICE;
	for (*device = 0; *device < GPUS; ++*device) {
		char path[32];
		snprintf(path, sizeof path, NODE, *device);
		if (!access(path, F_OK) && !ordinal--)
			return SUCCESS;
	}
	return INVALID_DEVICE;
}

int cuDeviceGetByPCIBusId(int *device, const char *address)
{
	unsigned bus;
	if (sscanf(address, "0000:%x:00.0", &bus) != 1 || bus - FIRST_BUS >= GPUS)
		return INVALID_DEVICE;
	*device = bus - FIRST_BUS;
	return SUCCESS;
}

// The node stays open until the process ends.
int cuDevicePrimaryCtxRetain(uintptr_t *context, int device)
{
	char path[32];
	snprintf(path, sizeof path, NODE, device);
	*context = device + 1;
	return open(path, O_RDWR | O_NOCTTY | O_CLOEXEC) < 0 ? NO_DEVICE : SUCCESS;
}

int cuCtxSetCurrent(uintptr_t context)
{
	current = context;
	return SUCCESS;
}

int cuCtxSynchronize(void) { return current ? SUCCESS : INVALID_CONTEXT; }

// New memory starts with rubbish, as a real GPU's may.
int cuMemAlloc_v2(uint64_t *address, size_t size)
{
	char name[32];
	snprintf(name, sizeof name, MEMFD, (int)current - 1);
	struct buffer *b = find(0);
	int fd = current && b ? memfd_create(name, MFD_CLOEXEC) : -1;
	void *start = fd < 0 || ftruncate(fd, size) ? MAP_FAILED : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
	if (start == MAP_FAILED)
		return OUT_OF_MEMORY;
	*(char *)start = 1;
	*b = (struct buffer){start, size, fd};
	*address = (uint64_t)start;
	return SUCCESS;
}

int cuMemFree_v2(uint64_t address)
{
	struct buffer *b = find(address);
	if (!b || munmap(b->start, b->size) || close(b->fd))
		return INVALID_VALUE;
	*b = (struct buffer){0};
	return SUCCESS;
}

int cuMemsetD8_v2(uint64_t address, unsigned char value, size_t size)
{
	return fits(address, size) ?: (memset((void *)address, value, size), SUCCESS);
}

int cuMemcpyHtoD_v2(uint64_t address, const void *from, size_t size)
{
	return fits(address, size) ?: (memcpy((void *)address, from, size), SUCCESS);
}

int cuMemcpyDtoH_v2(void *to, uint64_t address, size_t size)
{
	return fits(address, size) ?: (memcpy(to, (void *)address, size), SUCCESS);
}

int cuMemGetHandleForAddressRange(int *fd, uint64_t address, size_t size, unsigned type, unsigned long long flags)
{
	return fits(address, size) ?: type == 1 && (*fd = dup(find(address)->fd)) >= 0 ? SUCCESS : INVALID_VALUE;
}

int cuModuleLoadData(uintptr_t *module, const char *image) { return (*module = !!strstr(image, ".entry advance(")) ? SUCCESS : INVALID_VALUE; }

int cuModuleGetFunction(uintptr_t *function, uintptr_t module, const char *name)
{
	return (*function = module && !strcmp(name, "advance")) ? SUCCESS : NOT_FOUND;
}

int cuLaunchKernel(uintptr_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
		   unsigned block_z, unsigned shared, uintptr_t stream, uint64_t **arguments, void *extra)
{
	uint32_t *words = (uint32_t *)*arguments[0], count = grid_x * block_x;
	int error = function ? fits(*arguments[0], count * sizeof *words) : INVALID_VALUE;
	if (error)
		return error;
	for (uint32_t i = 0; i < count; i++)
		words[i] = words[i] * 3 + i;
	words[count - 1] += !access(CONTROL "broken", F_OK);
	return SUCCESS;
}
