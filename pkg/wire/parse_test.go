package wire_test

import (
	"testing"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestParseTerms(t *testing.T) {
	for input, want := range map[[2]string]wire.Terms{
		{"", ""}:            {TTL: 10 * time.Minute, Grace: 5 * time.Second},
		{"1s", "delete"}:    {TTL: time.Second, Grace: 500 * time.Millisecond},
		{" 90 S ", " Keep"}: {TTL: 90 * time.Second, Grace: 5 * time.Second, OnLoss: wire.OnLossKeep},
	} {
		got, err := wire.ParseTerms(input[0], input[1])
		check.OK(t, err)
		check.Equal(t, got, want)
	}
	for _, ttl := range []string{"0", "90", "999ms", "25h", "-1m", "never"} {
		_, err := wire.ParseTerms(ttl, "")
		check.Says(t, err, "leaseTTL", "1s to 24h")
	}
	_, err := wire.ParseTerms("", "evict")
	check.Says(t, err, "onLoss", `"delete" or "keep"`)
}

func TestParsePCIAddress(t *testing.T) {
	for want, text := range map[string]string{"0000:01:10.2": "0000:01:10.2", "0000:af:1f.7": " AF:1F.7", "beef:00:00.0": "beef:00:00.0"} {
		got, err := wire.ParsePCIAddress(text)
		check.OK(t, err)
		check.Equal(t, got.String(), want)
	}
	for _, text := range []string{"", "eth0", "01:20.0", "01:00.8", "../0000:01:00.0"} {
		_, err := wire.ParsePCIAddress(text)
		check.Is(t, err, wire.Invalid)
	}
}

func TestParseVolumeHandle(t *testing.T) {
	got, err := wire.ParseVolumeHandle("n1.example/fast/pvc-1")
	check.OK(t, err)
	check.Equal(t, got.String(), "n1.example/fast/pvc-1")
	check.Equal(t, got.Volume.Resource(), "volume/fast/pvc-1")
	for _, text := range []string{"", "n1/fast", "/fast/v", "n1/../v", "n1/fast/v/w", "n1/fast/v\n"} {
		_, err := wire.ParseVolumeHandle(text)
		check.Is(t, err, wire.Invalid)
	}
}
