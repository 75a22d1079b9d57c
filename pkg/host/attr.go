package host

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// ReadAttr reads an attribute in sysfs, procfs or configfs.
func ReadAttr(path ...string) (string, error) {
	data, err := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(data)), err
}

// IsGone reports whether an error says that a file, or the process, cgroup or device behind it, no longer exists.
func IsGone(err error) bool {
	return errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ESRCH) || errors.Is(err, syscall.ENODEV)
}

// WriteAttr sets an attribute, and never creates a file. Its error does not show the value.
func WriteAttr(value string, path ...string) error {
	f, err := os.OpenFile(filepath.Join(path...), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}
