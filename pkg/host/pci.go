package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"fabricbios.io/fabricbios/pkg/wire"
)

const pciBus = "/sys/bus/pci"

// A PCIDevice is a PCI function as sysfs shows it.
type PCIDevice wire.PCIAddress

// LinkDevice returns the function behind a network interface of the host.
func LinkDevice(name string) (PCIDevice, error) {
	return pciLink(filepath.Join("/sys/class/net", name, "device"))
}

func pciLink(path string) (PCIDevice, error) {
	target, err := os.Readlink(path)
	if err != nil {
		return PCIDevice{}, err
	}
	address, err := wire.ParsePCIAddress(filepath.Base(target))
	return PCIDevice(address), err
}

func (d PCIDevice) String() string { return wire.PCIAddress(d).String() }

// Path returns where one of the function's attributes is in sysfs.
func (d PCIDevice) Path(name string) string {
	return filepath.Join(pciBus, "devices", d.String(), name)
}

// PF returns the physical function of a virtual one.
func (d PCIDevice) PF() (PCIDevice, error) { return pciLink(d.Path("physfn")) }

// VFs returns a physical function's virtual ones, by index.
func (d PCIDevice) VFs() ([]PCIDevice, error) {
	var vfs []PCIDevice
	for {
		vf, err := pciLink(d.Path(fmt.Sprint("virtfn", len(vfs))))
		if errors.Is(err, fs.ErrNotExist) {
			return vfs, nil
		}
		if err != nil {
			return nil, err
		}
		vfs = append(vfs, vf)
	}
}

// Link returns the name of the function's network interface in the host's namespace.
func (d PCIDevice) Link() (string, error) {
	entries, err := os.ReadDir(d.Path("net"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	if len(entries) == 0 {
		return "", fmt.Errorf("%s has no interface in the host's network namespace", d)
	}
	return entries[0].Name(), nil
}

// Driver returns the name of the bound driver, or "" if there is none.
func (d PCIDevice) Driver() (string, error) {
	target, err := os.Readlink(d.Path("driver"))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return filepath.Base(target), err
}

// Unbind detaches the function's driver, and reads that back.
func (d PCIDevice) Unbind() error {
	err := WriteAttr(d.String(), d.Path("driver/unbind"))
	if driver, readErr := d.Driver(); readErr != nil || driver != "" {
		return fmt.Errorf("%s is still bound to %q: %w", d, driver, errors.Join(err, readErr, fs.ErrExist))
	}
	return nil
}

// Bind attaches a driver.
func (d PCIDevice) Bind(driver string) error {
	return WriteAttr(d.String(), pciBus, "drivers", driver, "bind")
}
