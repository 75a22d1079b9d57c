// fabricbios-rdma-example writes to a pod's leased RDMA region and reads it back,
// once a second. It keeps trying after a failure, to show that access stays cut off.
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"fabricbios.io/fabricbios/internal/version"
	"fabricbios.io/fabricbios/pkg/rdmaclient"
)

func main() {
	showVersion := flag.Bool("version", false, "print the version")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "Write to this pod's leased RDMA region and read it back, once a second.")
		flag.PrintDefaults()
	}
	if flag.Parse(); *showVersion {
		fmt.Println("fabricbios-rdma-example version", version.String())
	} else if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "fabricbios-rdma-example:", err)
		os.Exit(1)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	dirs := rdmaclient.Dirs()
	if len(dirs) == 0 {
		return errors.New("no region: run this in a container that has fabricbios.io/rdma among its limits")
	}
	region, err := rdmaclient.Open(ctx, dirs[0])
	if err != nil {
		return err
	}
	defer region.Close()

	for round, tick := 1, time.Tick(time.Second); ctx.Err() == nil; round++ {
		if err := roundTrip(ctx, region, uint64(round)); err == nil {
			fmt.Printf("ok %d: RDMA WRITE and READ of 4 KiB on %s\n", round, region.Provider())
		} else if ctx.Err() == nil {
			fmt.Printf("FAILED %d: %v; the agent says: %s\n", round, err, askAgent(ctx, region))
		}
		select {
		case <-ctx.Done():
		case <-tick:
		}
	}
	return nil
}

// askAgent does not wait long: a lease may have expired because the agent is frozen.
func askAgent(ctx context.Context, region *rdmaclient.Region) string {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if err := region.Check(ctx); err != nil {
		return strings.ReplaceAll(err.Error(), "\n", ": ")
	}
	return "the lease is held"
}

func roundTrip(ctx context.Context, region *rdmaclient.Region, round uint64) error {
	const block = 4096
	offset := round % (region.Size() / block) * block
	written, read := make([]byte, block), make([]byte, block)
	rand.Read(written)
	if err := region.Write(ctx, written, offset); err != nil {
		return err
	}
	if err := region.Read(ctx, read, offset); err != nil {
		return err
	}
	if !bytes.Equal(written, read) {
		return errors.New("read back other bytes than were written")
	}
	return nil
}
