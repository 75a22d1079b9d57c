package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/client-go/kubernetes"

	"fabricbios.io/fabricbios/internal/cli"
	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/controller"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/kube"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Together these fit the five minutes for which Helm waits.
const revokePatience, podPatience = 2 * time.Minute, 2 * time.Minute

func (o *options) drainCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "drain", Short: "Revoke every lease, and have the providers grant none for ten minutes, as before an uninstall", Args: cobra.NoArgs}
	server := cmd.Flags().String("controller", "", "`HOST:PORT` of the running controller")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return o.drain(cmd.Context(), *server, cmd.OutOrStdout()) }
	return cmd
}

// drain ends every lease of the fabric, and fails unless each provider has verified that.
func (o *options) drain(ctx context.Context, server string, out io.Writer) error {
	if err := cli.CheckAddress("controller", server); err != nil {
		return err
	}
	api, err := kube.NewClient(o.kubeconfig)
	if err != nil {
		return err
	}
	ca, err := controller.EnsureCA(ctx, api, o.namespace)
	if err != nil {
		return err
	}
	self, err := identity.Enrol(ctx, "", ca.Trust(), ca.Enroller(identity.Principal{Role: identity.Operator, Name: "uninstall"}))
	if err != nil {
		return err
	}
	client := control.NewClient(self)
	defer client.Close()
	leases, err := revokeAll(ctx, client, control.ControllerPeer(server))
	fmt.Fprintln(out, len(leases), "leases have ended")
	if err != nil {
		return err
	}
	if err := awaitPods(ctx, api, leases); err != nil {
		fmt.Fprintln(out, "not waiting any longer:", err)
	}
	return nil
}

func revokeAll(ctx context.Context, client *control.Client, server control.Peer) ([]wire.Lease, error) {
	ctx, cancel := context.WithTimeout(ctx, revokePatience)
	defer cancel()
	var known wire.Providers
	err := pace.Poll(ctx, time.Second, func() (err error) {
		known, err = control.Call(ctx, client, server, wire.ProviderQuery, wire.Empty{})
		return err
	})
	ended, errs := make([][]wire.Lease, len(known.Providers)), make([]error, len(known.Providers))
	var work sync.WaitGroup
	for i, p := range known.Providers {
		work.Go(func() {
			errs[i] = control.Stream(ctx, client, control.ProviderPeer(p), wire.ProviderDrain, wire.Empty{}, func(page wire.Leases) error {
				ended[i] = append(ended[i], page.Leases...)
				return nil
			})
		})
	}
	work.Wait()
	return slices.Concat(ended...), errors.Join(append(errs, err)...)
}

// awaitPods lets the controller delete the pods that lost a lease, and the agents unmount their volumes.
func awaitPods(ctx context.Context, api kubernetes.Interface, leases []wire.Lease) error {
	ctx, cancel := context.WithTimeout(ctx, podPatience)
	defer cancel()
	for _, l := range slices.DeleteFunc(leases, func(l wire.Lease) bool { return l.Terms.OnLoss == wire.OnLossKeep }) {
		for _, ref := range l.Pods {
			if err := pace.Poll(ctx, time.Second, func() error { return kube.Gone(ctx, api, ref) }); err != nil {
				return err
			}
		}
	}
	return nil
}
