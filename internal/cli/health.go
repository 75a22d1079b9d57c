package cli

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
)

const httpTimeout = 30 * time.Second

// Health answers the kubelet's probes: /livez for as long as the process runs, and /readyz once it serves.
type Health struct {
	address string
	ready   atomic.Bool
}

// AddFlag declares the flag on cmd.
func (h *Health) AddFlag(cmd *cobra.Command) {
	cmd.Flags().StringVar(&h.address, "health-listen", "", "TCP `HOST:PORT` on which to serve /livez and /readyz")
}

// Check validates the flag.
func (h *Health) Check() error {
	if h.address == "" {
		return nil
	}
	return CheckAddress("health-listen", h.address)
}

// Ready says that the daemon has its identity and its state, and serves.
func (h *Health) Ready() { h.ready.Store(true) }

// Serve answers in the background until ctx ends, if the flag asks for that.
func (h *Health) Serve(ctx context.Context, log *slog.Logger) {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /livez", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !h.ready.Load() {
			http.Error(w, "still recovering, or waiting to enrol", http.StatusServiceUnavailable)
		}
	})
	serveHTTP(ctx, "health-listen", h.address, mux, log)
}

// serveHTTP only logs a port that is taken, which must not keep leases from being renewed or ended.
func serveHTTP(ctx context.Context, flag, address string, handler http.Handler, log *slog.Logger) {
	if address == "" {
		return
	}
	server := &http.Server{Addr: address, Handler: handler, ReadTimeout: httpTimeout, WriteTimeout: httpTimeout}
	context.AfterFunc(ctx, func() { server.Close() })
	go func() {
		if err := server.ListenAndServe(); !errors.Is(err, http.ErrServerClosed) {
			log.Error("cannot serve on --"+flag, "err", err)
		}
	}()
}
