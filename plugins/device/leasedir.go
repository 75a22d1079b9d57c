package device

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"fabricbios.io/fabricbios/internal/atomicfile"
	"fabricbios.io/fabricbios/internal/unixsock"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/keeper"
	"fabricbios.io/fabricbios/pkg/wire"
)

// unclaimedFor is far longer than the kubelet takes from Allocate to its checkpoint.
const unclaimedFor = time.Minute

// leaseDirs keeps the directories that pods mount, and serves the socket in each.
// Having a directory is a pod's only proof of its lease.
type leaseDirs struct {
	root    string
	cdi     cdiDir
	keeper  *keeper.Keeper
	log     *slog.Logger
	servers sync.WaitGroup

	mu     sync.Mutex
	served map[string]servedDir
}

type servedDir struct {
	// keys are those of its leases, first the one that its binding names.
	keys []string
	stop context.CancelFunc
}

func newLeaseDirs(root string, cdi cdiDir, k *keeper.Keeper, log *slog.Logger) *leaseDirs {
	return &leaseDirs{root: root, cdi: cdi, keeper: k, log: log, served: map[string]servedDir{}}
}

// makeDir opens the directory to any user of the pod. Its parent keeps out those of the host.
func makeDir(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return os.Chmod(dir, 0o755)
}

// resume serves again the directories of the leases that the keeper has resumed.
func (d *leaseDirs) resume(ctx context.Context) error {
	keys := map[wire.LeaseID]string{}
	for _, h := range d.keeper.List(keyPrefix) {
		keys[h.ID] = h.Key
	}
	entries, err := os.ReadDir(d.root)
	for _, entry := range entries {
		dir := filepath.Join(d.root, entry.Name())
		binding, unleased := agentapi.LeaseDir(dir).Binding()
		if unleased != nil || keys[binding.Lease] == "" {
			continue
		}
		held := []string{keys[binding.Lease]}
		if nic := binding.NIC; nic != nil && nic.Lease != binding.Lease && keys[nic.Lease] != "" {
			held = append(held, keys[nic.Lease])
		}
		err = errors.Join(err, d.serve(ctx, dir, held))
	}
	return err
}

func (d *leaseDirs) publish(ctx context.Context, dir string, keys []string, binding agentapi.Binding) error {
	data, err := json.MarshalIndent(binding, "", "  ")
	if err == nil {
		err = makeDir(dir)
	}
	if err == nil {
		err = d.serve(ctx, dir, keys)
	}
	if err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(dir, agentapi.BindingFile), append(data, '\n'), 0o644)
}

// serve outlives ctx, until withdraw or close.
func (d *leaseDirs) serve(ctx context.Context, dir string, keys []string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if s, ok := d.served[dir]; ok {
		d.served[dir] = servedDir{keys, s.stop}
		return nil
	}
	listener, err := unixsock.Listen(ctx, filepath.Join(dir, agentapi.LeaseSocket), 0o666)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	d.served[dir] = servedDir{keys, stop}
	d.servers.Go(func() {
		err := unixsock.ServeJSON(ctx, listener, unixsock.Limits{AtOnce: 64, PerSecond: 200}, func(ctx context.Context, r agentapi.LeaseRequest) (wire.Empty, error) {
			return wire.Empty{}, d.answer(ctx, d.keysOf(dir), r)
		})
		if err != nil {
			d.log.Error("a pod's lease socket failed", "dir", dir, "err", err)
		}
	})
	return nil
}

func (d *leaseDirs) keysOf(dir string) []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.served[dir].keys
}

// held returns the first of some leases, if all of them are held.
func (d *leaseDirs) held(keys []string) (first keeper.Holding, _ error) {
	ok := false
	for _, key := range slices.Backward(keys) {
		if first, ok = d.keeper.Get(key); !ok || first.Lost != 0 {
			break
		}
	}
	if !ok {
		return first, wire.Errorf(wire.LeaseEnded, "the pod has no lease")
	}
	return first, first.Err()
}

func (d *leaseDirs) answer(ctx context.Context, keys []string, r agentapi.LeaseRequest) error {
	switch h, err := d.held(keys); {
	case err != nil || r.Bind == nil:
		return err
	case h.Binding.RDMA == nil:
		return wire.Errorf(wire.Unsupported, "the lease has no region to bind to")
	case !r.Bind.GID.IsValid():
		return wire.Errorf(wire.Invalid, "bind.gid is missing; want the local GID, written as an IPv6 address")
	default:
		return d.keeper.Bind(ctx, h, r.Bind.Wire())
	}
}

// withdraw removes the directories of a lease whose pod is gone.
func (d *leaseDirs) withdraw(key string) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for dir, s := range d.served {
		if slices.Contains(s.keys, key) {
			s.stop()
			delete(d.served, dir)
			err = errors.Join(err, d.remove(dir))
		}
	}
	return err
}

// remove takes the CDI device first, as the directory is the only record of it.
func (d *leaseDirs) remove(dir string) error {
	if err := os.RemoveAll(d.cdi.path(dir)); err != nil {
		return err
	}
	return os.RemoveAll(dir)
}

// removeUnclaimed removes the directories that have neither a lease nor a live pod.
func (d *leaseDirs) removeUnclaimed(claimed map[string]bool) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	entries, err := os.ReadDir(d.root)
	for _, entry := range entries {
		dir := filepath.Join(d.root, entry.Name())
		if _, served := d.served[dir]; served || claimed[dir] {
			continue
		}
		if info, gone := entry.Info(); gone == nil && time.Since(info.ModTime()) > unclaimedFor {
			err = errors.Join(err, d.remove(dir))
		}
	}
	return err
}

func (d *leaseDirs) close() {
	d.mu.Lock()
	for _, s := range d.served {
		s.stop()
	}
	d.mu.Unlock()
	d.servers.Wait()
}
