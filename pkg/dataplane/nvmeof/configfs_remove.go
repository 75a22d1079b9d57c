package nvmeof

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"fabricbios.io/fabricbios/pkg/host"
)

// cutOff ends all access to the subsystem, and reads that back. The order matters:
// unlinking the port disconnects the host but does not drain its I/O, disabling the
// namespace drains, and unlinking the host only keeps it from coming back.
func (e export) cutOff() error {
	ports, portsErr := list(filepath.Join(configfs, "ports"))
	errs := []error{portsErr}
	for _, port := range ports {
		errs = append(errs, removeVerified(filepath.Join(configfs, "ports", port, "subsystems", e.Binding.NQN)))
	}
	namespaces, namespacesErr := list(e.subsystem("namespaces"))
	for _, namespace := range namespaces {
		errs = append(errs, disable(e.subsystem("namespaces", namespace)))
	}
	hosts, hostsErr := list(e.subsystem("allowed_hosts"))
	for _, nqn := range hosts {
		errs = append(errs, removeVerified(e.subsystem("allowed_hosts", nqn)))
	}
	return errors.Join(append(errs, namespacesErr, hostsErr)...)
}

func disable(namespace string) error {
	if err := host.WriteAttr("0", namespace, "enable"); err != nil {
		return err
	}
	if !has(namespace, attr{"enable", "0"}) {
		return fmt.Errorf("%s is still enabled", namespace)
	}
	return nil
}

// remove deletes what build made, and nothing that it did not.
func (e export) remove() error {
	if err := removeVerified(e.namespace()); err != nil {
		return err
	}
	if foreign, _ := list(e.subsystem("namespaces")); len(foreign) > 0 {
		return fmt.Errorf("%s is not ours; remove it and remediate", e.subsystem("namespaces", foreign[0]))
	}
	return errors.Join(removeVerified(e.subsystem()), removeVerified(e.host()), removeTLSKeys(e.Binding.NQN))
}

func removeVerified(path string) error {
	if err := removeIfPresent(path); err != nil {
		return err
	}
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		return errors.Join(fmt.Errorf("%s is still there after its removal", path), err)
	}
	return nil
}
