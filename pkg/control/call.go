package control

import (
	"context"
	"errors"
	"fmt"

	"github.com/quic-go/quic-go"

	"fabricbios.io/fabricbios/pkg/wire"
)

// Call sends a request and returns its one reply. If the error matches
// wire.Unavailable, the request may or may not have taken effect.
func Call[Request, Reply any](ctx context.Context, c *Client, peer Peer, op wire.Operation[Request, Reply], request Request) (Reply, error) {
	var reply Reply
	err := c.exchange(ctx, peer, wire.Opcode(op), request, func(f wire.Frame) error {
		return wire.Unmarshal(f.Payload, &reply)
	})
	return reply, err
}

// Stream sends a request and calls fn with each reply.
func Stream[Request, Reply any](ctx context.Context, c *Client, peer Peer, op wire.Operation[Request, Reply], request Request, fn func(Reply) error) error {
	return c.exchange(ctx, peer, wire.Opcode(op), request, func(f wire.Frame) error {
		if !f.More { // The last frame of a stream only says that it is complete.
			return nil
		}
		var reply Reply
		if err := wire.Unmarshal(f.Payload, &reply); err != nil {
			return err
		}
		return fn(reply)
	})
}

func (c *Client) exchange(ctx context.Context, peer Peer, op wire.Opcode, request any, fn func(wire.Frame) error) error {
	payload, err := wire.Marshal(request)
	if err != nil {
		return err
	}
	stream, reply, err := c.begin(ctx, peer, wire.Frame{Op: op, Payload: payload})
	if errors.Is(err, errLost) { // The peer restarted or retired the connection, and every operation can be repeated.
		stream, reply, err = c.begin(ctx, peer, wire.Frame{Op: op, Payload: payload})
	}
	if err != nil {
		return transportError(peer, err)
	}
	defer stream.close()
	for {
		if err := reply.Err(); err != nil {
			return err
		}
		if err := fn(reply); err != nil || !reply.More {
			return err
		}
		if reply, err = stream.read(ctx); err != nil {
			return transportError(peer, err)
		}
	}
}

var errLost = errors.New("connection lost")

// markLost adds errLost to the error of a connection that worked once and is gone.
func markLost(conn *quic.Conn, err error) error {
	_, reset := errors.AsType[*quic.StatelessResetError](err)
	_, idle := errors.AsType[*quic.IdleTimeoutError](err)
	closed, ok := errors.AsType[*quic.ApplicationError](err)
	if reset || idle || ok && closed.Remote {
		<-conn.Context().Done() // Streams hear of it first, and a retry must not find this connection.
		return fmt.Errorf("%w: %w", errLost, err)
	}
	return err
}

// A request is a stream that is cancelled along with its context.
type request struct {
	stream *quic.Stream
	unhook func() bool
}

// begin sends a frame and reads the first reply.
func (c *Client) begin(ctx context.Context, peer Peer, frame wire.Frame) (*request, wire.Frame, error) {
	conn, err := c.connect(ctx, peer)
	if err != nil {
		return nil, wire.Frame{}, err
	}
	stream, err := conn.OpenStreamSync(ctx)
	if err != nil {
		return nil, wire.Frame{}, markLost(conn, err)
	}
	r := &request{stream, context.AfterFunc(ctx, func() {
		stream.CancelWrite(0)
		stream.CancelRead(0)
	})}
	// A server that refuses a request early stops reading it, and its reply says why.
	writeErr := errors.Join(wire.WriteFrame(stream, frame), stream.Close())
	if errors.Is(writeErr, wire.TooLarge) {
		r.close()
		return nil, wire.Frame{}, writeErr
	}
	reply, err := r.read(ctx)
	if err != nil {
		r.close()
		return nil, wire.Frame{}, markLost(conn, err)
	}
	return r, reply, nil
}

func (r *request) read(ctx context.Context) (wire.Frame, error) {
	frame, err := wire.ReadFrame(r.stream)
	if err != nil && ctx.Err() != nil {
		return frame, ctx.Err()
	}
	return frame, err
}

func (r *request) close() {
	r.unhook()
	r.stream.CancelRead(0)
}
