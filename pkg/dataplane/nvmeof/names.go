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
	anchorNQN = nqnPrefix + "anchor"
)

func subsystemNQN(id wire.LeaseID) string { return nqnPrefix + "lease:" + id.String() }
func hostNQN(id wire.LeaseID) string      { return nqnPrefix + "host:" + id.String() }

// This is narrower than NVMe allows, because the kernel's connect string has no quoting.
var safeNQN = regexp.MustCompile(`^nqn\.\d{4}-\d{2}\.[A-Za-z0-9.:_-]{1,211}$`)

// chapSecret writes a key in the DH-HMAC-CHAP secret representation, untransformed.
func chapSecret(key [32]byte) string {
	checked := binary.LittleEndian.AppendUint32(key[:], crc32.ChecksumIEEE(key[:]))
	return "DHHC-1:00:" + base64.StdEncoding.EncodeToString(checked) + ":"
}
