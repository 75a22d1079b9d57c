// Package wire defines the control protocol: frames, the TLV encoding of their
// payloads, and every message. docs/protocol.md gives the byte layout.
package wire

import (
	"encoding/binary"
	"fmt"
	"io"
)

const (
	// Version is the protocol version in every frame header.
	Version = 1
	// MaxPayload is the largest payload that a frame may carry.
	MaxPayload = 1 << 20

	magic      = 0x4642 // "FB"
	headerSize = 12
)

// A Frame is one request or one reply.
type Frame struct {
	Op Opcode
	// Status is OK in a request. In a reply, any other value makes the payload an error's text.
	Status Status
	// More says that another reply follows on the stream.
	More    bool
	Payload []byte
}

const flagMore = 0x01

// WriteFrame writes f in one call to w.
func WriteFrame(w io.Writer, f Frame) error {
	if len(f.Payload) > MaxPayload {
		return tooLarge(len(f.Payload))
	}
	var flags byte
	if f.More {
		flags = flagMore
	}
	b := make([]byte, 0, headerSize+len(f.Payload))
	b = binary.BigEndian.AppendUint16(b, magic)
	b = append(b, Version, flags)
	b = binary.BigEndian.AppendUint16(b, uint16(f.Op))
	b = binary.BigEndian.AppendUint16(b, uint16(f.Status))
	b = binary.BigEndian.AppendUint32(b, uint32(len(f.Payload)))
	_, err := w.Write(append(b, f.Payload...))
	return err
}

// ReadFrame reads one frame. It refuses an oversized one from its header alone.
func ReadFrame(r io.Reader) (Frame, error) {
	var h [headerSize]byte
	if _, err := io.ReadFull(r, h[:]); err != nil {
		return Frame{}, fmt.Errorf("read frame header: %w", err)
	}
	length := int(binary.BigEndian.Uint32(h[8:]))
	switch {
	case binary.BigEndian.Uint16(h[0:]) != magic:
		return Frame{}, Errorf(Malformed, "not a fabricBIOS frame")
	case h[2] != Version:
		return Frame{}, Errorf(Unsupported, "protocol version %d; this build speaks %d", h[2], Version)
	case length > MaxPayload:
		return Frame{}, tooLarge(length)
	}
	// Memory grows with the bytes that arrive, not with the length that a peer claims.
	payload, err := io.ReadAll(io.LimitReader(r, int64(length)))
	if err == nil && len(payload) < length {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return Frame{}, fmt.Errorf("read frame payload: %w", err)
	}
	return Frame{
		Op:      Opcode(binary.BigEndian.Uint16(h[4:])),
		Status:  Status(binary.BigEndian.Uint16(h[6:])),
		More:    h[3]&flagMore != 0,
		Payload: payload,
	}, nil
}

func tooLarge(n int) error {
	return Errorf(TooLarge, "payload of %d bytes; the limit is %d", n, MaxPayload)
}
