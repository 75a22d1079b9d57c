package lease

import "sync/atomic"

// A milestone is a channel that is closed once. It takes no memory unless it is being waited for.
type milestone struct{ c atomic.Pointer[chan struct{}] }

var passed = func() *chan struct{} {
	c := make(chan struct{})
	close(c)
	return &c
}()

func (m *milestone) reached() <-chan struct{} {
	m.c.CompareAndSwap(nil, new(make(chan struct{})))
	return *m.c.Load()
}

func (m *milestone) reach() {
	if c := m.c.Swap(passed); c != nil && c != passed {
		close(*c)
	}
}
