package controller

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/cache"

	"fabricbios.io/fabricbios/pkg/kube"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A Site says where a volume may be stored. It can be reached from everywhere.
type Site struct {
	Pool string
	// Provider, if it is set, overrides the zones.
	Provider string
	// Required lists the zones allowed, and is empty for any. A provider with no zone
	// always is. Preferred lists the best ones, in order.
	Required, Preferred []string
}

func (s Site) admits(o offer) bool {
	if s.Provider != "" {
		return o.Name == s.Pool && o.provider == s.Provider
	}
	return o.Name == s.Pool && (len(s.Required) == 0 || o.zone == kube.NoZone || slices.Contains(s.Required, o.zone))
}

func (s Site) rank(o offer) int {
	if i := slices.Index(s.Preferred, o.zone); i >= 0 {
		return i
	}
	return len(s.Preferred)
}

// An offer is one provider's pool.
type offer struct {
	wire.Pool
	provider, zone string
}

func (o offer) String() string { return fmt.Sprintf("%s/%s in zone %s", o.provider, o.Name, o.zone) }

func (c *Controller) offers(ctx context.Context) ([]offer, error) {
	announcements, err := c.directory.heardWithin(ctx, staleAfter)
	if err == nil && !cache.WaitForCacheSync(ctx.Done(), c.nodes.HasSynced) {
		err = wire.Errorf(wire.Unavailable, "the controller has not listed the nodes yet")
	}
	if err != nil {
		return nil, err
	}
	var offers []offer
	for _, a := range announcements {
		// The kind itself is listed only when the whole target is missing, unready or fenced.
		if slices.ContainsFunc(a.Resources, func(r wire.Resource) bool { return r.ID == wire.KindVolume.Resource() }) {
			continue
		}
		zone := cmp.Or(a.Zone, kube.NoZone)
		if object, ok, _ := c.nodes.GetStore().GetByKey(a.Provider.Name); ok {
			node, _ := object.(*corev1.Node)
			zone = kube.Zone(node)
		}
		for _, pool := range a.Pools {
			offers = append(offers, offer{pool, a.Provider.Name, zone})
		}
	}
	return offers, nil
}

// Capacity returns the free space at a site, and the largest volume that fits.
func (c *Controller) Capacity(ctx context.Context, site Site) (free, largest uint64, _ error) {
	offers, err := c.offers(ctx)
	for _, o := range offers {
		if site.admits(o) {
			free, largest = free+o.Free, max(largest, o.Free)
		}
	}
	return free, largest, err
}

// choose returns the provider with the most room in the best zone that has enough.
func (c *Controller) choose(ctx context.Context, site Site, size uint64) (string, error) {
	all, err := c.offers(ctx)
	if err != nil {
		return "", err
	}
	offers := slices.DeleteFunc(slices.Clone(all), func(o offer) bool { return !site.admits(o) })
	if len(offers) == 0 {
		return "", wire.Errorf(wire.NotFound, "pool: no provider that can export volumes offers %q in the zones %q; the pools on offer are %q",
			path.Join(site.Provider, site.Pool), site.Required, all[:min(len(all), 20)])
	}
	roomiest := slices.MaxFunc(offers, func(a, b offer) int { return cmp.Compare(a.Free, b.Free) })
	switch {
	case roomiest.Unavailable != "":
		return "", wire.Errorf(wire.Exhausted, "pool %s: %s", roomiest, roomiest.Unavailable)
	case roomiest.Free < size:
		return "", wire.Errorf(wire.Exhausted, "pool %q has at most %d bytes free, and the volume needs %d", site.Pool, roomiest.Free, size)
	}
	offers = slices.DeleteFunc(offers, func(o offer) bool { return o.Free < size })
	return slices.MinFunc(offers, func(a, b offer) int {
		return cmp.Or(cmp.Compare(site.rank(a), site.rank(b)), cmp.Compare(b.Free, a.Free))
	}).provider, nil
}
