package control

import (
	"io"
	"net"
	"net/netip"
	"sync"

	"golang.org/x/time/rate"

	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A quota bounds one caller. Requests are counted for each operation apart, so that a
// flood of one never holds up the same caller's renewals.
type quota struct {
	// total is the connections of all callers with this quota.
	total, connections int
	atOnce             int
	perSecond, burst   int
	// bytes is what the requests that are open may have together.
	bytes int
}

var (
	memberQuota    = &quota{total: 32768, connections: 128, atOnce: 1024, perSecond: 2000, burst: 10000, bytes: 16 * wire.MaxPayload}
	anonymousQuota = &quota{total: 1024, connections: 128, atOnce: 64, perSecond: 100, burst: 500, bytes: 256 << 10}
)

// A client is a verified identity, or else an address.
type client struct {
	identity.Principal
	address netip.Addr
}

// accounts has one account for each client that is connected.
type accounts struct {
	mu     sync.Mutex
	open   map[client]*account
	totals map[*quota]int
}

type account struct {
	*quota
	// complaints bounds the lines that it gets in the log.
	complaints *rate.Limiter
	connected  int // under accounts.mu

	mu    sync.Mutex
	lanes map[wire.Opcode]*lane
	held  int
}

type lane struct {
	open      int
	allowance *rate.Limiter
}

// arriving is the lane of requests that have not been read yet. No operation has its number.
const arriving wire.Opcode = 0

func (as *accounts) connect(caller identity.Principal, from net.Addr) (_ *account, disconnect func(), _ error) {
	who, q := client{Principal: caller}, memberQuota
	if udp, ok := from.(*net.UDPAddr); ok && caller.Role == identity.Anonymous {
		who.address, q = udp.AddrPort().Addr(), anonymousQuota
	}
	as.mu.Lock()
	defer as.mu.Unlock()
	a := as.open[who]
	switch {
	case as.totals[q] >= q.total:
		return nil, nil, wire.Errorf(wire.Unavailable, "the server has %d such connections, which is the limit", q.total)
	case a == nil:
		a = &account{quota: q, complaints: rate.NewLimiter(10, 100), lanes: map[wire.Opcode]*lane{}}
		as.open[who] = a
	case a.connected >= q.connections:
		return nil, nil, wire.Errorf(wire.Unavailable, "%s has %d connections, which is the limit", caller, q.connections)
	}
	a.connected++
	as.totals[q]++
	return a, func() {
		as.mu.Lock()
		defer as.mu.Unlock()
		as.totals[q]--
		if a.connected--; a.connected == 0 {
			delete(as.open, who)
		}
	}, nil
}

// enter admits a request to a lane, which it must leave.
func (a *account) enter(op wire.Opcode) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	l := a.lanes[op]
	if l == nil {
		l = &lane{allowance: rate.NewLimiter(rate.Limit(a.perSecond), a.burst)}
		a.lanes[op] = l
	}
	switch {
	case l.open >= a.atOnce:
		return wire.Errorf(wire.Unavailable, "the caller has %d such requests open, which is the limit", a.atOnce)
	case op != arriving && !l.allowance.Allow():
		return wire.Errorf(wire.Unavailable, "the caller sends more than %d such requests a second, which is the limit", a.perSecond)
	}
	l.open++
	return nil
}

func (a *account) leave(op wire.Opcode) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.lanes[op].open--
}

// hold changes the bytes that the caller's requests have, and reports whether they are within its quota.
func (a *account) hold(n int) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.held += n
	return a.held <= a.bytes
}

// A metered reader charges what it reads to an account, until it is released.
type metered struct {
	io.Reader
	account *account
	read    int
}

func (m *metered) Read(p []byte) (int, error) {
	n, err := m.Reader.Read(p)
	if m.read += n; !m.account.hold(n) {
		return 0, wire.Errorf(wire.Unavailable, "the caller's open requests have over %d bytes, which is the limit", m.account.bytes)
	}
	return n, err
}

func (m *metered) release() { m.account.hold(-m.read) }
