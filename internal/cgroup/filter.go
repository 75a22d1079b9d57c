package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// A pod's filter is one BPF program on its cgroup, and a map of the devices that the
// program refuses. Both live as long as the cgroup, whatever becomes of this process.
const (
	filterName = "fabricbios_deny"
	maxDenied  = 4096
)

// filters keeps two leases from giving one pod a filter each.
var filters sync.Mutex

// Deny makes every later open of the devices fail in the pod, and reads that back.
func (a Access) Deny() error {
	return a.withFilter(true, func(denied *ebpf.Map, d Device) error {
		if err := denied.Put(d, uint8(1)); err != nil {
			return err
		}
		return denied.Lookup(d, new(uint8))
	})
}

// Allow undoes the Deny of an earlier lease.
func (a Access) Allow() error {
	return a.withFilter(false, func(denied *ebpf.Map, d Device) error {
		if err := denied.Delete(d); !errors.Is(err, ebpf.ErrKeyNotExist) {
			return err
		}
		return nil
	})
}

// withFilter attaches a filter even to allow, so that a kernel that cannot cut a
// lease off does not grant it.
func (a Access) withFilter(mayBeGone bool, change func(*ebpf.Map, Device) error) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("filter the devices of %s: %w", a.Pod.Cgroup, err)
		}
	}()
	filters.Lock()
	defer filters.Unlock()
	dir, err := os.Open(a.Pod.Cgroup)
	if mayBeGone && errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer dir.Close()
	denied, err := findFilter(dir)
	if err == nil && denied == nil {
		denied, err = attachFilter(dir)
	}
	if err != nil {
		if _, gone := os.Stat(a.Pod.Cgroup); mayBeGone && errors.Is(gone, fs.ErrNotExist) {
			return nil // The kubelet removed it meanwhile.
		}
		return err
	}
	defer denied.Close()
	for _, d := range a.Devices {
		err = errors.Join(err, change(denied, d))
	}
	return err
}

// findFilter returns the map of a cgroup's filter, or nil.
func findFilter(dir *os.File) (*ebpf.Map, error) {
	attached, err := link.QueryPrograms(link.QueryOptions{Target: int(dir.Fd()), Attach: ebpf.AttachCGroupDevice})
	if err != nil {
		return nil, err
	}
	for _, p := range attached.Programs {
		program, err := ebpf.NewProgramFromID(p.ID)
		if err != nil {
			return nil, err
		}
		info, err := program.Info()
		if err = errors.Join(err, program.Close()); err != nil {
			return nil, err
		}
		if maps, _ := info.MapIDs(); info.Name == filterName && len(maps) == 1 {
			return ebpf.NewMapFromID(maps[0])
		}
	}
	return nil, nil
}

func attachFilter(dir *os.File) (*ebpf.Map, error) {
	denied, err := ebpf.NewMap(&ebpf.MapSpec{Name: filterName, Type: ebpf.Hash, KeySize: 8, ValueSize: 1, MaxEntries: maxDenied, Flags: unix.BPF_F_NO_PREALLOC})
	if err != nil {
		return nil, err
	}
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: filterName, Type: ebpf.CGroupDevice, Instructions: refuse(denied)})
	if err == nil {
		defer program.Close()
		// Unlike a BPF link, this kind of attachment needs no descriptor kept open. With
		// ALLOW_MULTI the runtime's own filters run as well, and any one of them can refuse.
		err = link.RawAttachProgram(link.RawAttachProgramOptions{Target: int(dir.Fd()), Program: program, Attach: ebpf.AttachCGroupDevice, Flags: unix.BPF_F_ALLOW_MULTI})
	}
	if err != nil {
		return nil, errors.Join(err, denied.Close())
	}
	return denied, nil
}

// refuse reads a struct bpf_cgroup_dev_ctx: the access and the type, the major, the
// minor. It lets mknod pass, without which a runtime could not start the container.
func refuse(denied *ebpf.Map) asm.Instructions {
	const readOrWrite = (unix.BPF_DEVCG_ACC_READ | unix.BPF_DEVCG_ACC_WRITE) << 16
	return asm.Instructions{
		asm.LoadMem(asm.R2, asm.R1, 0, asm.Word),
		asm.Mov.Reg(asm.R3, asm.R2),
		asm.And.Imm(asm.R2, 0xffff),
		asm.JNE.Imm(asm.R2, unix.BPF_DEVCG_DEV_CHAR, "pass"),
		asm.And.Imm(asm.R3, readOrWrite),
		asm.JEq.Imm(asm.R3, 0, "pass"),

		asm.LoadMem(asm.R2, asm.R1, 4, asm.Word),
		asm.StoreMem(asm.RFP, -8, asm.R2, asm.Word),
		asm.LoadMem(asm.R2, asm.R1, 8, asm.Word),
		asm.StoreMem(asm.RFP, -4, asm.R2, asm.Word),
		asm.LoadMapPtr(asm.R1, denied.FD()),
		asm.Mov.Reg(asm.R2, asm.RFP),
		asm.Add.Imm(asm.R2, -8),
		asm.FnMapLookupElem.Call(),
		asm.JEq.Imm(asm.R0, 0, "pass"),

		asm.Mov.Imm(asm.R0, 0),
		asm.Return(),
		asm.Mov.Imm(asm.R0, 1).WithSymbol("pass"),
		asm.Return(),
	}
}
