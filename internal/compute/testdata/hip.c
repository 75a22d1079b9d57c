// A double of HIP and hiprtc, whose one GPU is the CPU. With WRONG defined, it miscounts.
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, DEVICE = 3 };
static const char code[] = "compiled";
static __thread int current;

const char *hipGetErrorName(int error) { return error == INVALID_DEVICE ? "hipErrorInvalidDevice" : "hipErrorInvalidValue"; }
int hipDeviceGetByPCIBusId(int *device, const char *address) { return *device = DEVICE, strcmp(address, "0000:03:00.0") ? INVALID_DEVICE : 0; }
int hipSetDevice(int device) { return current = device, 0; }
int hipDeviceSynchronize(void) { return current == DEVICE ? 0 : INVALID_DEVICE; }
int hipMalloc(void **address, size_t size) { return !(*address = malloc(size)); }
int hipFree(void *address) { return free(address), 0; }
int hipMemsetD8(void *address, unsigned char value, size_t size) { return !memset(address, value, size); }
int hipMemcpyHtoD(void *to, void *from, size_t size) { return !memcpy(to, from, size); }
int hipMemcpyDtoH(void *to, void *from, size_t size) { return !memcpy(to, from, size); }
int hipModuleLoadData(const void **module, const char *image) { return *module = code, !!strcmp(image, code); }
int hipModuleGetFunction(const void **function, void *module, const char *name) { return *function = module, !!strcmp(name, "advance"); }

int hipModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
			  unsigned block_z, unsigned shared, void *stream, unsigned ***arguments, void **extra)
{
	unsigned *words = *arguments[0];
	for (unsigned i = 0; i < grid_x * block_x; i++)
		words[i] = words[i] * 3 + i;
#ifdef WRONG
	words[1000]++;
#endif
	return function == code ? 0 : INVALID_VALUE;
}

const char *hiprtcGetErrorString(int result) { return "HIPRTC_ERROR_COMPILATION"; }
int hiprtcCreateProgram(char **program, const char *source, const char *name, int headers, char **sources, char **names) { return !(*program = strdup(source)); }
int hiprtcCompileProgram(char *program, int count, char **options) { return current != DEVICE || !strstr(program, "void advance("); }
int hiprtcGetCodeSize(char *program, size_t *size) { return *size = strlen(code), 0; }
int hiprtcGetCode(char *program, char *to) { return !memcpy(to, code, strlen(code)); }
