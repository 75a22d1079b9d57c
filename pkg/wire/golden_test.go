package wire_test

import (
	"bytes"
	"encoding/hex"
	"reflect"
	"strings"
	"testing"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

func unhex(t *testing.T, text string) []byte {
	t.Helper()
	b, err := hex.DecodeString(strings.Join(strings.Fields(text), ""))
	check.OK(t, err)
	return b
}

// The vectors are worked out from docs/protocol.md, not from the encoder.
func TestGoldenMessages(t *testing.T) {
	zeros := func(n int) string { return strings.Repeat("00", n) }
	for name, c := range map[string]struct {
		message any
		hex     string
	}{
		"RDMA binding": {
			&wire.Binding{RDMA: &wire.RDMABinding{RKey: 0x11223344, RemoteAddr: 0x0102030405060708, QPNum: 0x11, GID: [16]byte{0xfe, 0x80}, Port: 1, Length: 4096, PSN: 5, MTU: 1024, LID: 2}},
			`0200 0056  0201 0004 11223344  0202 0008 0102030405060708  0203 0004 00000011  0204 0010 fe80` + zeros(14) +
				`0205 0002 0001  0206 0008 0000000000001000  0207 0004 00000005  0208 0002 0400  0209 0002 0002`,
		},
		"NVMe binding": {
			&wire.Binding{NVMe: &wire.NVMeBinding{NQN: "nqn", Address: "::1", Port: 4420, Transport: wire.NVMeTCP, HostNQN: "h", HostID: [16]byte{1}, HostKey: [32]byte{2}, ControllerKey: [32]byte{3}, UUID: [16]byte{4}}},
			`0300 008e  0301 0003 6e716e  0302 0003 3a3a31  0303 0002 1144  0304 0001 00  0305 0001 68  0306 0010 01` + zeros(15) +
				`0307 0020 02` + zeros(31) + `0308 0020 03` + zeros(31) + `0309 0010 04` + zeros(15),
		},
		"NVMe parameters": {
			&wire.Params{NVMe: &wire.NVMeParams{TLS: true}},
			`0300 000a  0001 0001 00  0002 0001 01`,
		},
		"clone": {
			&wire.CloneRequest{Name: wire.VolumeName{Pool: "p", Name: "v"}, Source: wire.Source{Name: "s", Snapshot: true}, Size: 4096},
			`0001 000a 0001 0001 70 0002 0001 76  0002 000a 0001 0001 73 0002 0001 01  0003 0008 0000000000001000  0004 0008` + zeros(8),
		},
		"SR-IOV binding": {
			&wire.Binding{SRIOV: &wire.SRIOVBinding{VF: wire.PCIAddress{0, 0, 1, 0x82}, Index: 1, PF: wire.PCIAddress{0, 0, 1, 0}}, Link: &wire.LinkBinding{Index: 9, MAC: [6]byte{2, 0, 0, 0, 0, 1}}},
			`0500 0016  0501 0004 00000182  0502 0002 0001  0503 0004 00000100   0580 0012  0581 0004 00000009  0582 0006 020000000001`,
		},
		"GPU binding": {
			&wire.Binding{
				GPU:    &wire.GPUBinding{Lease: wire.LeaseID{1}, Resource: "gpu/a", Access: wire.GPUCopy | wire.GPULaunch, Queues: wire.GPUCap{Limit: 27}, Memory: wire.GPUCap{Limit: 1 << 32, Enforced: true}, RevocationEpoch: 3},
				Device: &wire.DeviceBinding{Nodes: []wire.DeviceNode{{Path: "a", HostPath: "b", Major: 195, Minor: 1}}, Files: []wire.DriverFile{{Path: "c", HostPath: "d"}}},
			},
			`0600 005b  0601 0010 01` + zeros(15) + `0602 0005 6770752f61  0603 0004 00000006  0604 0011 0001 0008 000000000000001b 0002 0001 00
			 0605 0011 0001 0008 0000000100000000 0002 0001 01  0606 0008 0000000000000003
			 0800 002c  0801 001a 0001 0001 61 0002 0001 62 0003 0004 000000c3 0004 0004 00000001  0802 000a 0001 0001 63 0002 0001 64`,
		},
		"CXL binding": {
			&wire.Binding{CXL: &wire.CXLBinding{Region: "r", Targets: []wire.CXLTarget{{Port: "p", Decoder: "d"}}, Start: 1 << 36, Length: 1 << 30, Align: 1 << 21}},
			`0700 0037  0701 0001 72  0702 000a 0001 0001 70 0002 0001 64  0703 0008 0000001000000000  0704 0008 0000000040000000  0705 0008 0000000000200000`,
		},
		"token": {
			&wire.Token{ID: wire.LeaseID{0xaa}, Audience: "p", Holder: "h", Resource: "vf/a", Pod: wire.Pod{UID: "u"}, Terms: wire.Terms{TTL: time.Second, OnLoss: wire.OnLossKeep}, NotAfter: time.Unix(0, 0x1234)},
			`0001 0010 aa` + zeros(15) + `0002 0001 70  0003 0001 68  0004 0004 76662f61  0005 0005 0001 0001 75
			 0006 0029  0001 0008 000000003b9aca00  0002 0008` + zeros(8) + `0003 0001 01  0004 0008` + zeros(8) + `0007 0008 0000000000001234`,
		},
		"renewals": {
			&wire.RenewReply{Results: []wire.Renewal{{}, {Status: wire.LeaseEnded, Reason: wire.ReasonRevoked}}},
			`0001 000b  0001 0002 0000  0002 0001 00   0001 000b  0001 0002 0011  0002 0001 02`,
		},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := wire.Marshal(c.message)
			check.OK(t, err)
			check.Equal(t, got, unhex(t, c.hex))
			decoded := reflect.New(reflect.TypeOf(c.message).Elem()).Interface()
			check.OK(t, wire.Unmarshal(got, decoded))
			check.Equal(t, decoded, c.message)
		})
	}
}

func TestGoldenFrame(t *testing.T) {
	frame := wire.Frame{Op: wire.Opcode(wire.LeaseRenew), Status: wire.Fenced, More: true, Payload: []byte{0xab}}
	var buffer bytes.Buffer
	check.OK(t, wire.WriteFrame(&buffer, frame))
	check.Equal(t, buffer.Bytes(), unhex(t, "4642 01 01 0102 0014 00000001 ab"))
	got, err := wire.ReadFrame(&buffer)
	check.OK(t, err)
	check.Equal(t, got, frame)
}

func TestTypeCodesAreThoseOfTheSpecification(t *testing.T) {
	check.Equal(t, []wire.ResourceType{wire.TypeMem, wire.TypeBlock, wire.TypeNet, wire.TypeGPU, wire.TypeCXL}, []wire.ResourceType{2, 3, 4, 5, 7})
}
