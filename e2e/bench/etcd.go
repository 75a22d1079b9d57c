package main

import (
	"context"
	"os"
	"strconv"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"fabricbios.io/fabricbios/internal/pace"
)

// An etcd is a single member with its defaults, and so with fsync and without TLS.
type etcd struct {
	process
	state string
	conns []*grpc.ClientConn
}

func (f *fabric) newEtcd(ctx context.Context) *etcd {
	e := &etcd{state: f.scratch()}
	e.process = start(append(strings.Fields(*etcdCmd), "--data-dir", e.state, "--log-level", "error")...)
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for range connections {
		must(pace.Poll(ctx, 50*time.Millisecond, func() error {
			conn := get(grpc.NewClient("127.0.0.1:2379", grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy()))
			if _, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte("k")}); err != nil {
				conn.Close()
				return err
			}
			e.conns = append(e.conns, conn)
			return nil
		}))
	}
	return e
}

func (e *etcd) close() {
	for _, conn := range e.conns {
		conn.Close()
	}
	e.kill()
	must(os.RemoveAll(e.state))
}

// Lease number i has the ID i+1.
func (e *etcd) alloc(ctx context.Context, i int, ttl time.Duration) {
	get(pb.NewLeaseClient(e.conns[i%connections]).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: int64(i + 1), TTL: int64(ttl.Seconds())}))
}

// attach gives a lease the key by whose deletion its end is seen.
func (e *etcd) attach(ctx context.Context, i int) {
	get(pb.NewKVClient(e.conns[i%connections]).Put(ctx, &pb.PutRequest{Key: []byte(strconv.Itoa(i)), Lease: int64(i + 1)}))
}

// renewAll sends keep-alives on one stream for each connection, without waiting for each answer.
func (e *etcd) renewAll(ctx context.Context, n, times int) time.Duration {
	return parallel(connections, connections, func(c int) {
		stream := get(pb.NewLeaseClient(e.conns[c]).LeaseKeepAlive(ctx))
		go func() {
			for i := c; i < n*times; i += connections {
				must(stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(i%n + 1)}))
			}
		}()
		for i := c; i < n*times; i += connections {
			if get(stream.Recv()).GetTTL() <= 0 {
				panic("etcd lost a lease")
			}
		}
	})
}

func (e *etcd) watchEnds(ctx context.Context, n int) func() map[int]time.Time {
	stream := get(pb.NewWatchClient(e.conns[0]).Watch(ctx))
	everything := &pb.WatchCreateRequest{Key: []byte{0}, RangeEnd: []byte{0}}
	must(stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: everything}}))
	get(stream.Recv())
	done := make(chan map[int]time.Time, 1)
	go func() {
		ends := map[int]time.Time{}
		for len(ends) < n {
			for _, event := range get(stream.Recv()).GetEvents() {
				if event.Type == mvccpb.DELETE {
					ends[get(strconv.Atoi(string(event.Kv.Key)))] = time.Now()
				}
			}
		}
		done <- ends
	}()
	return func() map[int]time.Time { return <-done }
}
