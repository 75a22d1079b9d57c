// Package cli holds what the binaries' command lines have in common.
package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"regexp"
	"strconv"
	"syscall"

	"github.com/spf13/cobra"

	"fabricbios.io/fabricbios/internal/version"
)

// Main runs a command until it ends or is signalled, and exits.
func Main(root *cobra.Command) {
	root.Version, root.SilenceUsage, root.SilenceErrors = version.String(), true, true
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w\n\n%s", err, cmd.UsageString())
	})
	// quic-go asks for the socket buffers of a bulk transfer, which this protocol never makes.
	_ = os.Setenv("QUIC_GO_DISABLE_RECEIVE_BUFFER_WARNING", "true")
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal kills.
	if err := root.ExecuteContext(ctx); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", root.Name(), err)
		os.Exit(1)
	}
}

// Daemon returns a command with no arguments and a --log-level flag, which exits
// cleanly on a signal.
func Daemon(name, about string, run func(context.Context, *slog.Logger) error) *cobra.Command {
	cmd := &cobra.Command{Use: name, Long: about, Args: cobra.NoArgs, CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true}}
	text := cmd.Flags().String("log-level", "info", "debug, info, warn or error")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		var level slog.Level
		if level.UnmarshalText([]byte(*text)) != nil {
			return fmt.Errorf("--log-level is %q; want debug, info, warn or error", *text)
		}
		err := run(cmd.Context(), slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})))
		if cmd.Context().Err() != nil && errors.Is(err, context.Canceled) {
			return nil
		}
		return err
	}
	return cmd
}

var hostName = regexp.MustCompile(`^[A-Za-z0-9.-]*$`)

// CheckAddress checks the value of a flag that takes HOST:PORT.
func CheckAddress(flag, value string) error {
	host, port, err := net.SplitHostPort(value)
	_, portErr := strconv.ParseUint(port, 10, 16)
	if _, ipErr := netip.ParseAddr(host); err != nil || portErr != nil || ipErr != nil && !hostName.MatchString(host) {
		return fmt.Errorf("--%s is %q; want HOST:PORT, such as 192.0.2.1:7411", flag, value)
	}
	return nil
}

// ParseIP reads the value of a flag that takes an IP address, or nothing.
func ParseIP(flag, value string) (netip.Addr, error) {
	ip, err := netip.ParseAddr(value)
	if value != "" && (err != nil || ip.IsUnspecified()) {
		return netip.Addr{}, fmt.Errorf("--%s is %q; want an IP address of this machine", flag, value)
	}
	return ip, nil
}
