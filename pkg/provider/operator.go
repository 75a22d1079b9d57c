package provider

import (
	"context"
	"errors"
	"io"

	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	resourcesPerPage = 256
	auditChunkSize   = 32 << 10
)

func (s *Server) providers(context.Context, identity.Principal, wire.Empty) (wire.Providers, error) {
	return wire.Providers{Providers: []wire.Provider{s.public}}, nil
}

func (s *Server) resources(_ context.Context, caller identity.Principal, _ wire.Empty, send func(wire.Resources) error) error {
	if caller.Role == identity.Agent && caller.Name != s.cfg.Name {
		return wire.Errorf(wire.Forbidden, "provider %q lists its resources to its own node's agent, not %s", s.cfg.Name, caller)
	}
	return sendPages(s.table.Resources(), resourcesPerPage, func(page []wire.Resource, _ bool) error {
		return send(wire.Resources{Resources: page})
	})
}

func (s *Server) remediate(_ context.Context, caller identity.Principal, r wire.RemediateRequest) (wire.Empty, error) {
	defer s.changed.Ring()
	return wire.Empty{}, s.table.Remediate(r.Resource, caller.String())
}

func (s *Server) readAudit(_ context.Context, _ identity.Principal, _ wire.Empty, send func(wire.AuditChunk) error) error {
	log, err := s.audit.Reader()
	for chunk := make([]byte, auditChunkSize); err == nil; {
		var n int
		if n, err = log.Read(chunk); n > 0 {
			if err := send(wire.AuditChunk{Data: chunk[:n]}); err != nil {
				return err
			}
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
