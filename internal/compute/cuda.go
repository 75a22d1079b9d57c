package compute

import (
	"fmt"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// The driver compiles PTX for whatever GPU it has, so no toolkit is needed.
const kernelPTX = `.version 6.0
.target sm_50
.address_size 64
.visible .entry advance(.param .u64 words) {
	.reg .b32 %r<4>;
	.reg .b64 %rd<2>;
	mov.u32 %r0, %ctaid.x;
	mov.u32 %r1, %ntid.x;
	mov.u32 %r2, %tid.x;
	mad.lo.u32 %r0, %r0, %r1, %r2;
	ld.param.u64 %rd0, [words];
	cvta.to.global.u64 %rd0, %rd0;
	mad.wide.u32 %rd1, %r0, 4, %rd0;
	ld.global.u32 %r3, [%rd1];
	mad.lo.u32 %r3, %r3, 3, %r0;
	st.global.u32 [%rd1], %r3;
	ret;
}
`

// handleDMABuf is CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD.
const handleDMABuf = 1

// OpenCUDA opens the GPU at a PCI address or, with none, the first of CUDA_VISIBLE_DEVICES.
func OpenCUDA(library, pciAddress string) (_ *GPU, err error) {
	var (
		initialize func(flags uint32) status
		byOrdinal  func(device *int32, ordinal int32) status
		byAddress  func(device *int32, address string) status
		retain     func(context *uintptr, device int32) status
		setCurrent func(context uintptr) status
		errorName  func(s status, name **byte) status
		device     int32
		context    uintptr
	)
	g := &GPU{
		enter: func() status { return setCurrent(context) },
		image: func() ([]byte, error) { return unix.ByteSliceFromString(kernelPTX) },
		describe: func(s status) string {
			var name *byte
			errorName(s, &name)
			return fmt.Sprintf("CUDA error %d %s", s, unix.BytePtrToString(name))
		},
	}
	g.library, err = bind(library, map[string]any{
		"cuInit": &initialize, "cuDeviceGet": &byOrdinal, "cuDeviceGetByPCIBusId": &byAddress, "cuGetErrorName": &errorName,
		"cuDevicePrimaryCtxRetain": &retain, "cuCtxSetCurrent": &setCurrent, "cuCtxSynchronize": &g.synchronize,
		"cuMemAlloc_v2": &g.allocate, "cuMemFree_v2": &g.free, "cuMemsetD8_v2": &g.fill,
		"cuMemcpyHtoD_v2": &g.copyIn, "cuMemcpyDtoH_v2": &g.copyOut,
		"cuModuleLoadData": &g.loadModule, "cuModuleGetFunction": &g.getFunction, "cuLaunchKernel": &g.launch,
	})
	if err == nil {
		err = g.check("start CUDA", initialize(0))
	}
	if err == nil && pciAddress == "" {
		err = g.check("find the GPU", byOrdinal(&device, 0))
	} else if err == nil {
		err = g.check("find GPU "+pciAddress, byAddress(&device, pciAddress))
	}
	if err == nil {
		err = g.check("make a context", retain(&context, device))
	}
	return g, err
}

// Export returns a dma-buf descriptor of a CUDA buffer, for the caller to close.
func (b *Buffer) Export() (int, error) {
	symbol, err := purego.Dlsym(b.gpu.library, "cuMemGetHandleForAddressRange")
	if err != nil {
		return 0, fmt.Errorf("a dma-buf needs CUDA 11.7 or later: %w", err)
	}
	var export func(fd *int32, address uint64, size uintptr, kind uint32, flags uint64) status
	purego.RegisterFunc(&export, symbol)
	var fd int32
	err = b.gpu.do("export a dma-buf, which needs NVIDIA's open kernel modules", func() status { return export(&fd, b.Address, b.size, handleDMABuf, 0) })
	return int(fd), err
}
