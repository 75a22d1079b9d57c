package device

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/dataplane/rdma"
	"fabricbios.io/fabricbios/pkg/keeper"
	"fabricbios.io/fabricbios/pkg/kube"
	"fabricbios.io/fabricbios/pkg/wire"
)

const keyPrefix = "device/"

// A claim is one unit that the kubelet gave to one pod, and needs one lease. It has
// several directories if an init container had the unit before another container.
type claim struct {
	podUID, resource, unit string
	// node is the verbs device that the pod was given.
	node string
	dirs []string
}

func (c claim) key() string { return keyPrefix + c.podUID + "/" + c.unit }

// claims returns what the kubelet has allocated, by key.
func (m *manager) claims() (map[string]claim, error) {
	allocations, err := m.Kubelet.Allocations()
	claims := map[string]claim{}
	for _, a := range allocations {
		for _, mount := range a.Reply.GetMounts() {
			if filepath.Dir(mount.GetHostPath()) != m.Dir || len(a.Reply.GetDevices()) == 0 {
				continue
			}
			c := claim{podUID: a.PodUID, resource: a.Resource, unit: filepath.Base(mount.GetContainerPath()), node: a.Reply.GetDevices()[0].GetHostPath()}
			c.dirs = slices.Concat(claims[c.key()].dirs, []string{mount.GetHostPath()})
			claims[c.key()] = c
		}
	}
	return claims, err
}

// claimOn finds the pod that a unit is being started for.
func (m *manager) claimOn(claims map[string]claim, resource, unit string) (claim, error) {
	var found []claim
	for _, c := range claims {
		if pod := m.Pods.Get(c.podUID); c.resource == resource && c.unit == unit && pod != nil && !kube.Finished(pod) {
			found = append(found, c)
		}
	}
	if len(found) != 1 {
		return claim{}, fmt.Errorf("%d running pods that the agent knows of have unit %s; waiting for exactly one", len(found), unit)
	}
	return found[0], nil
}

// fulfil gives a claim a lease, unless it has one, and fills its directories.
func (m *manager) fulfil(ctx context.Context, c claim) error {
	unlock, err := m.locks.Lock(ctx, c.key())
	if err != nil {
		return err
	}
	defer unlock()
	pod := m.Pods.Get(c.podUID)
	if pod == nil {
		return fmt.Errorf("pod %s is gone", c.podUID)
	}
	ports, err := m.Ports.List()
	if err != nil {
		return err
	}
	i := slices.IndexFunc(ports, func(p rdma.Port) bool { return p.Node == c.node })
	if i < 0 {
		return fmt.Errorf("the pod's device %s has no active port", c.node)
	}
	h, err := m.Keeper.Acquire(ctx, keeper.Request{Key: c.key(), Want: wire.TokenRequest{Class: c.resource, Pod: kube.Ref(pod)}})
	if err != nil {
		return err
	}
	for _, dir := range c.dirs {
		if err := m.dirs.publish(ctx, dir, h.Key, describe(h, ports[i])); err != nil {
			return err
		}
	}
	return nil
}

func describe(h keeper.Holding, local rdma.Port) agentapi.Binding {
	b := h.Binding.RDMA
	return agentapi.Binding{Lease: h.ID, Provider: h.Provider.Name, RDMA: &agentapi.RDMABinding{
		RKey: b.RKey, RemoteAddr: b.RemoteAddr, Length: b.Length, Local: local.RDMAPort,
		Remote: agentapi.NewQueuePair(wire.QueuePair{QPNum: b.QPNum, GID: b.GID, PSN: b.PSN, MTU: b.MTU, LID: b.LID}),
	}}
}
