package sriov

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A NIC's driver may load at any time.
const provisionInterval = 10 * time.Second

// layout is locked to create VFs or change their drivers, and read-locked to bind or release
// one. In the middle of those, a VF that has a lease looks like one that has none.
var layout sync.RWMutex

type trouble struct{ err atomic.Pointer[error] }

func (t *trouble) get() error {
	if t == nil || t.err.Load() == nil {
		return nil
	}
	return *t.err.Load()
}

// Run keeps the NICs as the pools want them, until ctx ends.
func (t Transport) Run(ctx context.Context) {
	for running := len(t.config().Pools) > 0; running; running = pace.Sleep(ctx, provisionInterval) {
		t.trouble.err.Store(new(t.config().provision()))
	}
}

func (c Config) provision() (err error) {
	found := map[string]bool{}
	for _, nic := range nics() {
		err = errors.Join(err, c.createVFs(nic))
		vfs, _ := vfsOf(nic) // If it has just gone, it has none.
		for _, v := range vfs {
			if pool, ok := c.poolOf(v.traits()); ok {
				if found[pool.Name] = true; pool.Use == wire.VFIO {
					err = errors.Join(err, c.claimForVFIO(v))
				}
			}
		}
	}
	for _, pool := range c.Pools {
		if !found[pool.Name] {
			found[pool.Name], err = true, errors.Join(err, fmt.Errorf("no VF matches the pool %q", pool.Name))
		}
	}
	return err
}

// changeLayout does not wait: a stuck teardown would then hold up every other lease.
func changeLayout(change func() error) error {
	if !layout.TryLock() {
		return nil
	}
	defer layout.Unlock()
	return change()
}

// createVFs gives a NIC as many VFs as any pool asks of it. The kernel can add
// to their number only by destroying them all.
func (c Config) createVFs(nic string) error {
	pf, err := host.LinkDevice(nic)
	if err != nil {
		return err
	}
	var want int
	for _, pool := range c.Pools {
		if matches(pool.PFs, nic, pf.String()) {
			want = max(want, pool.Count)
		}
	}
	vfs, err := vfsOf(nic)
	if err != nil || len(vfs) >= want {
		return err
	}
	text, err := host.ReadAttr(pf.Path("sriov_totalvfs"))
	if most, _ := strconv.Atoi(text); want > most {
		return errors.Join(fmt.Errorf("count is %d, and %s can have %d VFs", want, nic, most), err)
	}
	return changeLayout(func() error {
		for _, v := range vfs {
			if err := v.checkUntouched(); err != nil {
				return fmt.Errorf("%s keeps its %d VFs, short of %d, while %s is in use: %w", nic, len(vfs), want, v.device, err)
			}
		}
		return errors.Join(host.WriteAttr("0", pf.Path("sriov_numvfs")), host.WriteAttr(strconv.Itoa(want), pf.Path("sriov_numvfs")))
	})
}

// checkUntouched also fails for a link that is merely up, as one is under DPDK's bifurcated drivers.
func (v vf) checkUntouched() error {
	if err := checkIdle(v.device); err != nil {
		return err
	}
	link, err := hostLink(v.device)
	if err == nil && link.Attrs().Flags&net.FlagUp != 0 {
		return fmt.Errorf("%s is up", link.Attrs().Name)
	}
	return err
}

func (c Config) claimForVFIO(v vf) error {
	if driver, err := v.device.Driver(); err != nil || driver == vfioDriver {
		return err
	}
	return changeLayout(func() error {
		now := v.traits()
		if pool, _ := c.poolOf(now); pool.Use != wire.VFIO { // A teardown had its driver off for a moment.
			return nil
		}
		var err error
		if now.driver != "" {
			err = checkIdle(v.device)
		}
		if err == nil {
			err = v.handToVFIO()
		}
		if err != nil {
			return fmt.Errorf("hand %s to %s: %w", v.device, vfioDriver, err)
		}
		return nil
	})
}
