package compute

import (
	"fmt"
	"path/filepath"
)

// AMD has no portable code, so the kernel is compiled for the GPU at hand.
const kernelHIP = `extern "C" __global__ void advance(unsigned *words) {
	unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
	words[i] = words[i] * 3 + i;
}
`

// OpenHIP opens the GPU at a PCI address, with the libraries in a ROCm directory.
func OpenHIP(dir, pciAddress string) (_ *GPU, err error) {
	var (
		byAddress func(device *int32, address string) status
		setDevice func(device int32) status
		device    int32
	)
	g := &GPU{enter: func() status { return setDevice(device) }}
	g.image = func() ([]byte, error) { return g.compile(filepath.Join(dir, "libhiprtc.so")) }
	g.library, err = bind(filepath.Join(dir, "libamdhip64.so"), map[string]any{
		"hipDeviceGetByPCIBusId": &byAddress, "hipSetDevice": &setDevice, "hipGetErrorName": &g.describe, "hipDeviceSynchronize": &g.synchronize,
		"hipMalloc": &g.allocate, "hipFree": &g.free, "hipMemsetD8": &g.fill, "hipMemcpyHtoD": &g.copyIn, "hipMemcpyDtoH": &g.copyOut,
		"hipModuleLoadData": &g.loadModule, "hipModuleGetFunction": &g.getFunction, "hipModuleLaunchKernel": &g.launch,
	})
	if err != nil {
		return nil, err
	}
	return g, g.check("find GPU "+pciAddress, byAddress(&device, pciAddress))
}

func (g *GPU) compile(library string) (code []byte, _ error) {
	var (
		create  func(program *uintptr, source, name string, headers int32, sources, names uintptr) int32
		compile func(program uintptr, count int32, options uintptr) int32
		getSize func(program uintptr, size *uintptr) int32
		getCode func(program uintptr, code *byte) int32
		explain func(result int32) string
	)
	_, err := bind(library, map[string]any{
		"hiprtcCreateProgram": &create, "hiprtcCompileProgram": &compile,
		"hiprtcGetCodeSize": &getSize, "hiprtcGetCode": &getCode, "hiprtcGetErrorString": &explain,
	})
	if err != nil {
		return nil, err
	}
	var program, size uintptr
	var result int32
	err = g.do("compile the kernel", func() status { // With no options, hiprtc compiles for the thread's device.
		if result = create(&program, kernelHIP, "advance.hip", 0, 0, 0); result == 0 {
			result = compile(program, 0, 0)
		}
		if result == 0 {
			result = getSize(program, &size)
		}
		if code = make([]byte, size+1); result == 0 {
			result = getCode(program, &code[0])
		}
		return 0
	})
	if result != 0 {
		return nil, fmt.Errorf("compile the kernel: %s", explain(result))
	}
	return code, err
}
