package nvmeof

import (
	"errors"
	"io"
	"os"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// These are offsets in the kernel's struct bpf_sk_lookup, and its two verdicts.
const (
	lookupProtocol, lookupLocalPort = 12, 60
	lookupDrop, lookupPass          = 0, 1
)

// refuseConnections makes the exports' TCP ports look closed to new connections, until Close
// or the end of the process. Established ones never come to the lookup that it changes.
//
// A host tries again after a refusal, but gives up for good if it gets through and its subsystem
// is not on the port. nvmet listens from a port's first link on, and links only one at a time.
func refuseConnections(exports []export) (io.Closer, error) {
	instructions := asm.Instructions{
		asm.Mov.Imm(asm.R0, lookupPass),
		asm.LoadMem(asm.R2, asm.R1, lookupProtocol, asm.Word),
		asm.JNE.Imm(asm.R2, unix.IPPROTO_TCP, "done"),
		asm.LoadMem(asm.R2, asm.R1, lookupLocalPort, asm.Word),
	}
	seen := map[uint16]bool{}
	for _, e := range exports {
		if port := e.Binding.Port; !seen[port] {
			seen[port], instructions = true, append(instructions, asm.JEq.Imm(asm.R2, int32(port), "refuse"))
		}
	}
	instructions = append(instructions, asm.Return().WithSymbol("done"), asm.Mov.Imm(asm.R0, lookupDrop).WithSymbol("refuse"), asm.Return())
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "fabricbios_gate", Type: ebpf.SkLookup, AttachType: ebpf.AttachSkLookup, Instructions: instructions})
	if err != nil {
		return nil, err
	}
	defer program.Close()
	netns, err := os.Open("/proc/self/ns/net")
	if err != nil {
		return nil, err
	}
	gate, err := link.AttachNetNs(int(netns.Fd()), program)
	return gate, errors.Join(err, netns.Close())
}
