package verbs

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestInfiniBandGoesByLIDAndRoCEByGID(t *testing.T) {
	near, far := [16]byte{0xfe, 0x80, 15: 2}, [16]byte{0xfe, 0xc0, 15: 2}
	e := Endpoint{port: agentapi.RDMAPort{Port: 2, GIDIndex: 3}, Local: wire.QueuePair{GID: [16]byte{0xfe, 0x80, 15: 1}}}
	for name, c := range map[string]struct {
		link ibvPortAttr
		gid  [16]byte
		want ibvQPAttr
	}{
		"RoCE":              {ibvPortAttr{linkLayer: linkInfiniBand + 1}, near, ibvQPAttr{ahPort: 2, isGlobal: 1, dgid: near, sgidIndex: 3, hopLimit: hopLimit}},
		"one subnet":        {ibvPortAttr{linkLayer: linkInfiniBand}, near, ibvQPAttr{ahPort: 2, dlid: 7}},
		"another subnet":    {ibvPortAttr{linkLayer: linkInfiniBand}, far, ibvQPAttr{ahPort: 2, dlid: 7, isGlobal: 1, dgid: far, sgidIndex: 3, hopLimit: hopLimit}},
		"a port wants GRHs": {ibvPortAttr{linkLayer: linkInfiniBand, flags: portNeedsGRH}, near, ibvQPAttr{ahPort: 2, dlid: 7, isGlobal: 1, dgid: near, sgidIndex: 3, hopLimit: hopLimit}},
	} {
		var got ibvQPAttr
		e.link = c.link
		if check.OK(t, e.address(&got, wire.QueuePair{GID: c.gid, LID: 7})); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
	e.link = ibvPortAttr{linkLayer: linkInfiniBand}
	check.Says(t, e.address(new(ibvQPAttr), wire.QueuePair{GID: near}), "no lid")
}
