// Package keylock serialises the work on one key without holding up other keys.
package keylock

import (
	"context"
	"fmt"
	"sync"
)

// Locks is a set of locks. Its zero value is ready to use.
type Locks struct {
	mu   sync.Mutex
	held map[string]chan struct{}
}

// Lock waits for a key until ctx ends.
func (l *Locks) Lock(ctx context.Context, key string) (unlock func(), err error) {
	for {
		unlock, released := l.try(key)
		if unlock != nil {
			return unlock, nil
		}
		select {
		case <-released:
		case <-ctx.Done():
			return nil, fmt.Errorf("another operation on %s is in progress: %w", key, ctx.Err())
		}
	}
}

// TryLock takes a key only if it is free.
func (l *Locks) TryLock(key string) (unlock func(), ok bool) {
	unlock, _ = l.try(key)
	return unlock, unlock != nil
}

func (l *Locks) try(key string) (unlock func(), released chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if released, ok := l.held[key]; ok {
		return nil, released
	}
	if l.held == nil {
		l.held = map[string]chan struct{}{}
	}
	l.held[key] = make(chan struct{})
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		close(l.held[key])
		delete(l.held, key)
	}, nil
}
