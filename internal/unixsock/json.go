package unixsock

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	maxMessage     = 64 << 10
	maxConnections = 64
	readTimeout    = 5 * time.Second
	serveTimeout   = time.Minute
)

// An envelope is the one line of JSON that answers a connection's one request.
type envelope[Reply any] struct {
	Result Reply       `json:"result,omitzero"`
	Status wire.Status `json:"status"`
	Error  string      `json:"error,omitempty"`
}

// ServeJSON answers one JSON request on each connection until ctx ends, and then
// closes the listener and waits for its handlers.
func ServeJSON[Request, Reply any](ctx context.Context, listener net.Listener, handler func(context.Context, Request) (Reply, error)) error {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	slots := make(chan struct{}, maxConnections)
	for {
		slots <- struct{}{}
		conn, err := listener.Accept()
		if err != nil {
			if ctx.Err() != nil {
				return nil
			}
			return err
		}
		handlers.Go(func() {
			defer func() { <-slots }()
			defer conn.Close()
			_ = json.NewEncoder(conn).Encode(answer(ctx, conn, handler)) // A caller that has left needs no reply.
		})
	}
}

func answer[Request, Reply any](ctx context.Context, conn net.Conn, handler func(context.Context, Request) (Reply, error)) envelope[Reply] {
	ctx, cancel := context.WithTimeout(ctx, serveTimeout)
	defer cancel()
	var request Request
	err := errors.Join(conn.SetReadDeadline(time.Now().Add(readTimeout)), json.NewDecoder(io.LimitReader(conn, maxMessage)).Decode(&request))
	if err != nil {
		err = wire.Errorf(wire.Malformed, "want one JSON object of at most %d bytes: %w", maxMessage, err)
		return envelope[Reply]{Status: wire.Malformed, Error: err.Error()}
	}
	reply, err := handler(ctx, request)
	if err != nil {
		return envelope[Reply]{Status: wire.StatusOf(err), Error: err.Error()}
	}
	return envelope[Reply]{Result: reply}
}

// CallJSON sends one request to a socket that ServeJSON serves.
func CallJSON[Reply any](ctx context.Context, path string, request any) (Reply, error) {
	var reply envelope[Reply]
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err == nil {
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { conn.Close() })()
		err = json.NewEncoder(conn).Encode(request)
	}
	if err == nil {
		err = json.NewDecoder(io.LimitReader(conn, maxMessage)).Decode(&reply)
	}
	if err != nil {
		return reply.Result, wire.Errorf(wire.Unavailable, "no answer from fabricbios-agent: %w", errors.Join(ctx.Err(), err))
	}
	return reply.Result, wire.Frame{Status: reply.Status, Payload: []byte(reply.Error)}.Err()
}
