// NVML, compiled against its real header. CONTROL/xid, with "GPU CODE", raises an XID once.
#include "double.h"

#include <dirent.h>
#include <nvml.h>

struct nvmlDevice_st {
	int index;
	int watched;
};
static struct nvmlDevice_st gpus[GPUS] = {{.index = 0}, {.index = 1}};

// inspect reports whether a process has a GPU's node open, and adds up its memory there.
static int inspect(int pid, int index, dev_t node, unsigned long long *memory)
{
	char path[64], memfd[32];
	snprintf(path, sizeof path, "/proc/%d/fd", pid);
	snprintf(memfd, sizeof memfd, "/memfd:" MEMFD, index);
	DIR *fds = opendir(path);
	if (!fds)
		return 0;
	int open = 0;
	for (struct dirent *fd; (fd = readdir(fds));) {
		char target[64] = "";
		struct stat s;
		if (readlinkat(dirfd(fds), fd->d_name, target, sizeof target - 1) < 0)
			continue;
		if (strstr(target, "/nvidia") && !fstatat(dirfd(fds), fd->d_name, &s, 0))
			open |= S_ISCHR(s.st_mode) && s.st_rdev == node;
		if (strstr(target, memfd) && !fstatat(dirfd(fds), fd->d_name, &s, 0))
			*memory += s.st_size;
	}
	closedir(fds);
	return open;
}

// scan counts a GPU's processes, and lists as many as there is room for.
static unsigned scan(int index, nvmlProcessInfo_t *infos, unsigned room, unsigned long long *memory)
{
	char path[32];
	struct stat node;
	unsigned count = 0;
	snprintf(path, sizeof path, NODE, index);
	DIR *proc = stat(path, &node) ? NULL : opendir("/proc");
	if (!proc)
		return 0;
	for (struct dirent *entry; (entry = readdir(proc));) {
		int pid = atoi(entry->d_name);
		if (pid && inspect(pid, index, node.st_rdev, memory) && count++ < room)
			infos[count - 1] = (nvmlProcessInfo_t){.pid = pid};
	}
	closedir(proc);
	return count;
}

nvmlReturn_t nvmlInit_v2(void) { return access("/dev/nvidiactl", F_OK) ? NVML_ERROR_DRIVER_NOT_LOADED : NVML_SUCCESS; }

nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

const char *nvmlErrorString(nvmlReturn_t result) { return result == NVML_ERROR_DRIVER_NOT_LOADED ? "Driver Not Loaded" : "Unknown Error"; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
	*count = GPUS;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
	if (index >= GPUS)
		return NVML_ERROR_INVALID_ARGUMENT;
	device->handle = &gpus[index];
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
	int index;
	return sscanf(uuid, UUID, &index) == 1 ? nvmlDeviceGetHandleByIndex_v2(index, device) : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length)
{
	snprintf(uuid, length, UUID, device.handle->index);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length)
{
	snprintf(name, length, "Test double");
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor)
{
	*minor = device.handle->index;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci)
{
	*pci = (nvmlPciInfo_t){.bus = FIRST_BUS + device.handle->index};
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
	*memory = (nvmlMemory_t){.total = GPU_MEMORY};
	scan(device.handle->index, NULL, 0, &memory->used);
	memory->free = memory->total - memory->used;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor)
{
	*major = 9, *minor = 0;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNumGpuCores(nvmlDevice_t device, unsigned *cores)
{
	*cores = 8 * 128;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) { return NVML_ERROR_NOT_SUPPORTED; }

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos)
{
	unsigned long long memory = 0;
	unsigned room = *count;
	*count = scan(device.handle->index, infos, room, &memory);
	return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos)
{
	*count = 0;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos)
{
	return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) { return NVML_SUCCESS; }

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set)
{
	for (int i = 0; i < GPUS; i++)
		gpus[i].watched = 0;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set)
{
	device.handle->watched = !!(types & nvmlEventTypeXidCriticalError);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned timeout)
{
	unsigned index, code;
	FILE *file = fopen(CONTROL "xid", "r");
	if (!file)
		return NVML_ERROR_TIMEOUT;
	int raised = fscanf(file, "%u %u", &index, &code) == 2 && index < GPUS && gpus[index].watched;
	fclose(file);
	if (!raised || unlink(CONTROL "xid"))
		return NVML_ERROR_TIMEOUT;
	*event = (nvmlEventData_t){.device.handle = &gpus[index], .eventType = nvmlEventTypeXidCriticalError, .eventData = code};
	return NVML_SUCCESS;
}
