// Package pace holds the waits that every loop in the daemons needs.
package pace

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"
)

// Sleep waits for d, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool { return Wakeup(nil).Sleep(ctx, d) }

// Jitter returns a duration from 80% to 100% of d.
func Jitter(d time.Duration) time.Duration { return d - rand.N(d/5+1) }

// Poll calls try until it returns nil or ctx ends, and then returns its last error.
func Poll(ctx context.Context, interval time.Duration, try func() error) error {
	for {
		err := try()
		if err == nil {
			return nil
		}
		if !Sleep(ctx, interval) {
			return errors.Join(err, context.Cause(ctx))
		}
	}
}

// A Wakeup cuts a loop's sleep short. Rings that the loop has not heard yet count as one.
type Wakeup chan struct{}

// NewWakeup returns a Wakeup that has not rung.
func NewWakeup() Wakeup { return make(Wakeup, 1) }

// Ring never blocks.
func (w Wakeup) Ring() {
	select {
	case w <- struct{}{}:
	default:
	}
}

// Sleep waits for d or a ring, and reports false if ctx has ended.
func (w Wakeup) Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-w:
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
