// cnirun calls a CNI plugin through libcni, as Multus does. The lab tests run it on a node.
//
// usage: cnirun add|check|del NETNS <config
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/containernetworking/cni/libcni"
)

func main() {
	if err := run(context.Background(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) != 2 {
		return errors.New("usage: cnirun add|check|del NETNS <config")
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
	switch args[0] {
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
