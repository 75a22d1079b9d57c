// Package churn runs ADD and DEL over and over, and kills the plugin at random points.
package churn

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

var errKilled, errRefused = errors.New("killed"), errors.New("refused for now")

// Config configures Run.
type Config struct {
	// Plugin is the path of the binary, beside those of IPAM. Network is its configuration.
	Plugin, Network string
	// Namespaces are all at work at once.
	Namespaces []string
	Cycles     int
	Log        func(format string, args ...any)
}

// A tally counts the calls of one command.
type tally struct {
	command               string
	done, killed, refused atomic.Int32
	// usual is how long the last one took that succeeded.
	usual atomic.Int64
}

// Run behaves like a runtime: it repeats a DEL that was killed, and that one must succeed.
// An ADD may be refused only with the code that asks for another try.
func Run(ctx context.Context, cfg Config) error {
	var cycles atomic.Int64
	add, del := &tally{command: "ADD"}, &tally{command: "DEL"}
	group, ctx := errgroup.WithContext(ctx)
	for _, netns := range cfg.Namespaces {
		group.Go(func() (err error) {
			for n := cycles.Add(1); n <= int64(cfg.Cycles) && err == nil; n = cycles.Add(1) {
				container := fmt.Sprint("churn", n)
				if err = cfg.persist(ctx, add, container, netns); err == nil || errors.Is(err, errKilled) {
					err = cfg.call(ctx, del, container, netns, rand.N(2) == 0)
				}
				if errors.Is(err, errKilled) {
					err = cfg.call(ctx, del, container, netns, false)
				}
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	for _, t := range []*tally{add, del} {
		cfg.Log("%s: %d done, %d killed, %d refused for now", t.command, t.done.Load(), t.killed.Load(), t.refused.Load())
		if t.done.Load() == 0 || t.killed.Load() == 0 {
			return fmt.Errorf("%s was never done, or never killed", t.command)
		}
	}
	return nil
}

// persist waits its turn where there are fewer VFs than namespaces.
func (cfg Config) persist(ctx context.Context, t *tally, container, netns string) error {
	for {
		if err := cfg.call(ctx, t, container, netns, rand.N(2) == 0); !errors.Is(err, errRefused) {
			return err
		}
		time.Sleep(rand.N(10 * time.Second))
	}
}

func (cfg Config) call(ctx context.Context, t *tally, container, netns string, kill bool) error {
	if usual := t.usual.Load(); kill && usual > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(rand.N(usual)))
		defer cancel()
	}
	cmd := exec.CommandContext(ctx, cfg.Plugin)
	cmd.Env = append(os.Environ(), "CNI_COMMAND="+t.command, "CNI_CONTAINERID="+container, "CNI_NETNS="+netns, "CNI_IFNAME=net1", "CNI_PATH="+filepath.Dir(cfg.Plugin))
	cmd.Stdin, cmd.WaitDelay = strings.NewReader(cfg.Network), time.Second
	start := time.Now()
	switch out, err := cmd.Output(); {
	case err == nil:
		t.done.Add(1)
		t.usual.Store(int64(time.Since(start)))
		return nil
	case ctx.Err() != nil:
		t.killed.Add(1)
		return errKilled
	case t.command == "ADD" && strings.Contains(string(out), `"code": 11`):
		t.refused.Add(1)
		return errRefused
	default:
		return fmt.Errorf("%s of %s: %w: %s", t.command, container, err, out)
	}
}
