package nvmeof

import (
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"regexp"

	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	nqnPrefix = "nqn.2026-01.io.fabricbios:"
	// The anchor is an empty subsystem that keeps the port listening. Without one,
	// unlinking the last lease would leave its host retrying instead of refused.
	anchorNQN   = nqnPrefix + "anchor"
	leasePrefix = nqnPrefix + "lease:"
)

func subsystemNQN(id wire.LeaseID) string { return leasePrefix + id.String() }
func hostNQN(id wire.LeaseID) string      { return nqnPrefix + "host:" + id.String() }

const maxNQN = 223

// An NQN is a month, a reversed domain name and an optional suffix. NVMe allows any
// UTF-8 in the suffix, but the kernel's connect string has no quoting.
var nqnSyntax = regexp.MustCompile(`^nqn\.\d{4}-(0[1-9]|1[0-2])(\.[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?)+(:[\w.:-]+)?$`)

func validNQN(nqn string) bool { return len(nqn) <= maxNQN && nqnSyntax.MatchString(nqn) }

// chapSecret writes a key in the DH-HMAC-CHAP secret representation, untransformed.
func chapSecret(key [32]byte) string {
	checked := binary.LittleEndian.AppendUint32(key[:], crc32.ChecksumIEEE(key[:]))
	return "DHHC-1:00:" + base64.StdEncoding.EncodeToString(checked) + ":"
}
