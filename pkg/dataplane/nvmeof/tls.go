package nvmeof

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/pkg/wire"
)

// The kernel hands each TLS handshake to tlshd, which finds the key in this keyring, at both ends.
const nvmeKeyring = ".nvme"

// addTLSKey files a binding's key, if it has one, as a retained SHA-256 key of its host and subsystem.
func addTLSKey(b wire.NVMeBinding) error {
	if b.TLSKey == nil {
		return nil
	}
	keyring, _, err := findTLSKeys(b.NQN)
	if err == nil && keyring == 0 {
		err = errors.New("the kernel has no keyring " + nvmeKeyring + "; TLS needs Linux 6.7, built with CONFIG_NVME_TCP_TLS and CONFIG_NVME_TARGET_TCP_TLS")
	}
	if err != nil {
		return err
	}
	_, err = unix.AddKey("psk", "NVMe0R01 "+b.HostNQN+" "+b.NQN, b.TLSKey[:], keyring)
	return os.NewSyscallError("add_key", err)
}

func removeTLSKeys(nqn string) error {
	keyring, keys, err := findTLSKeys(nqn)
	for _, key := range keys {
		// A key stays listed for a while after it is unlinked.
		if _, err := unix.KeyctlInt(unix.KEYCTL_UNLINK, key, keyring, 0, 0); err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENOKEY) {
			return fmt.Errorf("remove the TLS key of %s: %w", nqn, err)
		}
	}
	return err
}

// findTLSKeys reads /proc/keys, because keyctl searches only the keyrings that a process possesses.
func findTLSKeys(nqn string) (keyring int, keys []int, _ error) {
	table, err := os.ReadFile("/proc/keys")
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil, nil
	}
	for line := range strings.Lines(string(table)) {
		// ID, flags, usage, timeout, permissions, UID, GID, type, and the description with a colon.
		f := strings.Fields(line)
		if len(f) < 9 || f[5] != "0" {
			continue
		}
		switch id, _ := strconv.ParseInt(f[0], 16, 32); {
		case f[7] == "keyring" && f[8] == nvmeKeyring+":":
			keyring = int(id)
		case f[7] == "psk" && len(f) > 10 && f[10] == nqn+":":
			keys = append(keys, int(id))
		}
	}
	return keyring, keys, err
}
