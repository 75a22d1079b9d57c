package gpu

import (
	"context"

	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Tenants ends the containers of leases without asking the driver, which may be what has stopped a provider.
type Tenants struct{}

// Fence denies the GPU to a lease's pod, and kills the containers that have it.
func (Tenants) Fence(ctx context.Context, l lease.Lease) lease.Isolation {
	var ten tenant
	return lease.Isolation{CutOff: wire.Unmarshal(l.Intent, &ten) == nil && ten.Access.CutOff(ctx) == nil}
}
