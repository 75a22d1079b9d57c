package controller

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/discovery"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	// A provider that has been silent for staleAfter gets nothing new placed on it.
	staleAfter  = 3 * discovery.Interval
	forgetAfter = 24 * time.Hour
)

// The directory is what the providers have said: where they are, what they offer,
// and which leases they have.
type directory struct {
	client  *control.Client
	log     *slog.Logger
	warmAt  time.Time
	joined  pace.Wakeup
	mirrors *mirrors

	mu      sync.Mutex
	members map[string]*member
}

type member struct {
	wire.Announcement
	heardAt time.Time
	// told is the announcement as it came, unless another replica relayed it.
	told    *wire.Signed
	watched bool
	// leases are those that have not ENDED. With whole, the provider has no others.
	leases map[wire.LeaseID]wire.Lease
	whole  bool
}

func newDirectory(client *control.Client, warmup time.Duration, log *slog.Logger) *directory {
	return &directory{
		client: client, log: log, joined: pace.NewWakeup(), members: map[string]*member{},
		warmAt: time.Now().Add(cmp.Or(warmup, discovery.Interval+2*time.Second)),
	}
}

// announce takes a provider's own announcement. The connection is proof that it is fresh.
func (c *Controller) announce(_ context.Context, caller identity.Principal, signed wire.Signed) (wire.Empty, error) {
	a, err := discovery.Verify(c.self.Trust(), signed)
	if err != nil {
		return wire.Empty{}, err
	}
	if a.Provider.Name != caller.Name {
		return wire.Empty{}, wire.Errorf(wire.Forbidden, "%s may not relay the announcement of %q", caller, a.Provider.Name)
	}
	c.directory.heard(a, &signed)
	return wire.Empty{}, nil
}

func (c *Controller) providers(ctx context.Context, _ identity.Principal, _ wire.Empty) (wire.Providers, error) {
	var reply wire.Providers
	announcements, err := c.directory.heardWithin(ctx, forgetAfter)
	for _, a := range announcements {
		reply.Providers = append(reply.Providers, a.Provider)
	}
	return reply, err
}

func (d *directory) heard(a wire.Announcement, told *wire.Signed) {
	d.mu.Lock()
	defer d.mu.Unlock()
	m, ok := d.members[a.Provider.Name]
	if !ok {
		d.log.Info("provider joined", "provider", a.Provider.Name, "address", a.Provider.Address)
		m = new(member)
		d.members[a.Provider.Name] = m
		d.joined.Ring()
	}
	// A relayed one may have been overtaken. Silence outweighs that, as the provider's clock may have been set back.
	if told == nil && !a.IssuedAt.After(m.IssuedAt) && time.Since(m.heardAt) < discovery.Interval {
		return
	}
	m.Announcement, m.heardAt, m.told = a, time.Now(), told
	d.mirrors.announced(a.Provider.Name)
}

func (d *directory) lastWord(provider string) (_ wire.Announcement, fresh bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if m, ok := d.members[provider]; ok {
		return m.Announcement, time.Since(m.heardAt) < staleAfter
	}
	return wire.Announcement{}, false
}

// warm waits until every running provider has had time to announce itself, so that
// an answer just after a restart is not taken from half of the fabric.
func (d *directory) warm(ctx context.Context) error {
	if wait := time.Until(d.warmAt); wait > 0 && !pace.Sleep(ctx, wait) {
		return wire.Errorf(wire.Unavailable, "the controller has only just started")
	}
	return nil
}

// heardWithin returns the latest announcements, by provider name.
func (d *directory) heardWithin(ctx context.Context, age time.Duration) ([]wire.Announcement, error) {
	if err := d.warm(ctx); err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	var announcements []wire.Announcement
	for _, name := range slices.Sorted(maps.Keys(d.members)) {
		if m := d.members[name]; time.Since(m.heardAt) < age {
			announcements = append(announcements, m.Announcement)
		}
	}
	return announcements, nil
}

func (d *directory) provider(ctx context.Context, name string) (wire.Provider, error) {
	if p, ok := d.lookUp(name); ok {
		return p, nil
	}
	if err := d.warm(ctx); err != nil {
		return wire.Provider{}, err
	}
	p, ok := d.lookUp(name)
	if !ok {
		return p, wire.Errorf(wire.Unavailable, "provider %q has not announced itself", name)
	}
	return p, nil
}

// call makes a request of the provider with a name.
func call[Request, Reply any](ctx context.Context, d *directory, name string, op wire.Operation[Request, Reply], request Request) (reply Reply, _ error) {
	provider, err := d.provider(ctx, name)
	if err != nil {
		return reply, err
	}
	return control.Call(ctx, d.client, control.ProviderPeer(provider), op, request)
}

func (d *directory) lookUp(name string) (wire.Provider, bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if m, ok := d.members[name]; ok {
		return m.Provider, true
	}
	return wire.Provider{}, false
}
