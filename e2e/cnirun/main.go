// cnirun calls a CNI plugin through libcni, as Multus does. The lab tests run it on a node.
//
// usage: [POD_UID=UID] cnirun add|check|del NETNS <config
//
//	cnirun churn NETNS... <config
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"

	"github.com/containernetworking/cni/libcni"

	"fabricbios.io/fabricbios/e2e/internal/churn"
)

func main() {
	if err := run(context.Background(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) < 2 {
		return errors.New("usage: cnirun add|check|del|churn NETNS... <config")
	}
	data, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	network, err := libcni.NetworkPluginConfFromBytes(data)
	if err != nil {
		return err
	}
	cni := libcni.NewCNIConfig([]string{"/opt/cni/bin"}, nil)
	pod := &libcni.RuntimeConf{ContainerID: filepath.Base(args[1]), NetNS: args[1], IfName: "net1"}
	if uid := os.Getenv("POD_UID"); uid != "" {
		pod.Args = [][2]string{{"IgnoreUnknown", "1"}, {"K8S_POD_UID", uid}}
	}
	switch args[0] {
	case "churn":
		return churn.Run(ctx, churn.Config{Plugin: "/opt/cni/bin/fabricbios", Network: string(data), Namespaces: args[1:], Cycles: 200, Log: log.New(os.Stdout, "", 0).Printf})
	case "add":
		result, err := cni.AddNetwork(ctx, network, pod)
		if err != nil {
			return err
		}
		return result.Print()
	case "check":
		return cni.CheckNetwork(ctx, network, pod)
	case "del":
		return cni.DelNetwork(ctx, network, pod)
	default:
		return fmt.Errorf("no command %q", args[0])
	}
}
