package wire

import (
	"regexp"
	"strings"
)

// A VolumeName names a volume on one provider.
type VolumeName struct {
	Pool string `tlv:"1"`
	Name string `tlv:"2"`
}

var label = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

// ValidateLabel accepts the names that are safe as a path element: those of pools and volumes.
func ValidateLabel(what, name string) error {
	if !label.MatchString(name) {
		return Errorf(Invalid, "%s is %q; want 1 to 63 lower-case letters, digits and inner hyphens", what, name)
	}
	return nil
}

// Validate checks both parts of the name.
func (v VolumeName) Validate() error {
	if err := ValidateLabel("pool", v.Pool); err != nil {
		return err
	}
	return ValidateLabel("volume name", v.Name)
}

// Resource returns the volume's resource ID.
func (v VolumeName) Resource() ResourceID { return KindVolume.Resource(v.Pool, v.Name) }

// ParseVolumeName reads POOL/NAME.
func ParseVolumeName(text string) (VolumeName, error) {
	pool, name, _ := strings.Cut(text, "/")
	v := VolumeName{Pool: pool, Name: name}
	return v, v.Validate()
}

// A VolumeHandle names a volume anywhere in the fabric. Its text is the CSI volume ID.
type VolumeHandle struct {
	Provider string     `tlv:"1"`
	Volume   VolumeName `tlv:"2"`
}

func (h VolumeHandle) String() string { return h.Provider + "/" + h.Volume.Pool + "/" + h.Volume.Name }

// ParseVolumeHandle reads PROVIDER/POOL/NAME.
func ParseVolumeHandle(text string) (VolumeHandle, error) {
	provider, rest, _ := strings.Cut(text, "/")
	volume, err := ParseVolumeName(rest)
	if provider == "" || err != nil {
		return VolumeHandle{}, Errorf(Invalid, "volume ID is %q; want PROVIDER/POOL/NAME", text)
	}
	return VolumeHandle{Provider: provider, Volume: volume}, nil
}

// A Volume is a volume and its size in bytes.
type Volume struct {
	Name VolumeName `tlv:"1"`
	Size uint64     `tlv:"2"`
	// Formatted is false only while no filesystem has ever been mounted from the volume.
	Formatted bool `tlv:"3"`
}
