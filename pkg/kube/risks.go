package kube

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/keeper"
)

const riskInterval, warnTimeout = 2 * time.Second, 10 * time.Second

// WarnOfRisks gives a pod an Event for each spell in which a lease's renewals fail, until ctx ends.
func (p *NodePods) WarnOfRisks(ctx context.Context, k *keeper.Keeper, log *slog.Logger) {
	for told := map[string]bool{}; pace.Sleep(ctx, riskInterval); {
		current := map[string]bool{}
		for _, r := range k.AtRisk() {
			spell := fmt.Sprint(r.ID, ".", r.LostAt.Unix())
			current[spell] = told[spell] || p.warn(ctx, r, spell, log)
		}
		told = current
	}
}

func (p *NodePods) warn(ctx context.Context, r keeper.Risk, spell string, log *slog.Logger) (told bool) {
	ctx, cancel := context.WithTimeout(ctx, warnTimeout)
	defer cancel()
	message := fmt.Sprintf("Lease %s cannot be renewed, as provider %s at %s does not answer; it ends at %s unless that changes",
		r.ID, r.Provider.Name, r.Provider.Address, r.LostAt.UTC().Format(time.RFC3339))
	for _, ref := range r.Pods {
		if pod := p.Get(ref.UID); pod != nil {
			if err := WarnOnce(ctx, p.client, pod, spell, "LeaseAtRisk", message); err != nil {
				log.Debug("cannot warn a pod of its lease", "pod", ref, "err", err)
				return false
			}
		}
	}
	return true
}
