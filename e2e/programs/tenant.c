// A CUDA program that knows nothing of fabricBIOS. It prints a line each second, or
// as many times as its argument says.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int cuInit(unsigned), cuDeviceGet(int *, int), cuDevicePrimaryCtxRetain(uintptr_t *, int), cuCtxSetCurrent(uintptr_t);
int cuMemAlloc_v2(uint64_t *, size_t), cuMemsetD8_v2(uint64_t, unsigned char, size_t);

int main(int argc, char **argv)
{
	int device;
	uintptr_t context;
	uint64_t memory;
	setlinebuf(stdout);
	int error = cuInit(0) ?: cuDeviceGet(&device, 0) ?: cuDevicePrimaryCtxRetain(&context, device) ?: cuCtxSetCurrent(context) ?: cuMemAlloc_v2(&memory, 4096);
	for (int round = 1; !error && !(error = cuMemsetD8_v2(memory, round, 4096)); round++) {
		printf("ok %d: GPU %d\n", round, device);
		if (argc > 1 && round >= atoi(argv[1]))
			return 0;
		sleep(1);
	}
	printf("FAILED: CUDA error %d\n", error);
	return 1;
}
