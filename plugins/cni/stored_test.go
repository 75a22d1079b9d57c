package cni

import (
	"path/filepath"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/leasetest"
)

func TestAStoredAttachmentOpens(t *testing.T) {
	r, err := readRecord(filepath.Join(leasetest.Stored(t), "attachment.json"))
	check.OK(t, err)
	check.Equal(t, []any{r.Attachment.Network, r.Attachment.Interface, r.Netns.Cookie, r.IPAM.Plugin}, []any{"vf", "net1", uint64(21), "/opt/cni/bin/static"})
}
