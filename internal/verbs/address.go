package verbs

import "fabricbios.io/fabricbios/pkg/wire"

const hopLimit = 64

// address sets the way to a peer. InfiniBand goes by LID, and adds a global route
// header only for another subnet or where the port demands one. RoCE has only the header.
func (e *Endpoint) address(attr *ibvQPAttr, peer wire.QueuePair) error {
	attr.ahPort = e.port.Port
	if e.link.linkLayer == linkInfiniBand {
		if peer.LID == 0 {
			return wire.Errorf(wire.Invalid, "%s is InfiniBand, and the peer has no lid", e.port.Device)
		}
		attr.dlid = peer.LID
		if e.link.flags&portNeedsGRH == 0 && [8]byte(peer.GID[:]) == [8]byte(e.Local.GID[:]) {
			return nil
		}
	}
	attr.isGlobal, attr.dgid, attr.sgidIndex, attr.hopLimit = 1, peer.GID, e.port.GIDIndex, hopLimit
	return nil
}
