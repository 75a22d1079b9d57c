package control

import (
	"context"
	"slices"

	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A Mux routes operations to handlers. Its zero value serves none.
type Mux struct{ routes map[wire.Opcode]route }

type route struct {
	roles []identity.Role
	// serve sends all replies but the last, which it returns.
	serve func(ctx context.Context, caller identity.Principal, request []byte, send func(any) error) (any, error)
}

// Handle serves an operation that has one reply, to callers of the listed roles.
func Handle[Request, Reply any](m *Mux, op wire.Operation[Request, Reply],
	handler func(context.Context, identity.Principal, Request) (Reply, error), roles ...identity.Role,
) {
	add(m, op, roles, func(ctx context.Context, caller identity.Principal, request Request, _ func(any) error) (any, error) {
		return handler(ctx, caller, request)
	})
}

// HandleStream serves an operation that has any number of replies.
func HandleStream[Request, Reply any](m *Mux, op wire.Operation[Request, Reply],
	handler func(context.Context, identity.Principal, Request, func(Reply) error) error, roles ...identity.Role,
) {
	add(m, op, roles, func(ctx context.Context, caller identity.Principal, request Request, send func(any) error) (any, error) {
		return wire.Empty{}, handler(ctx, caller, request, func(reply Reply) error { return send(reply) })
	})
}

func add[Request, Reply any](m *Mux, op wire.Operation[Request, Reply], roles []identity.Role,
	serve func(context.Context, identity.Principal, Request, func(any) error) (any, error),
) {
	if m.routes == nil {
		m.routes = map[wire.Opcode]route{}
	}
	m.routes[wire.Opcode(op)] = route{roles, func(ctx context.Context, caller identity.Principal, payload []byte, send func(any) error) (any, error) {
		var request Request
		if err := wire.Unmarshal(payload, &request); err != nil {
			return nil, err
		}
		return serve(ctx, caller, request, send)
	}}
}

func (m *Mux) dispatch(ctx context.Context, caller identity.Principal, account *account, request wire.Frame, send func(any) error) (any, error) {
	r, ok := m.routes[request.Op]
	if !ok {
		return nil, wire.Errorf(wire.Unsupported, "operation %s is not served here", request.Op)
	}
	if !slices.Contains(r.roles, caller.Role) {
		return nil, wire.Errorf(wire.Forbidden, "%s may not ask for %s", caller, request.Op)
	}
	if err := account.enter(request.Op); err != nil {
		return nil, err
	}
	defer account.leave(request.Op)
	return r.serve(ctx, caller, request.Payload, send)
}
