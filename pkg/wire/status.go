package wire

import (
	"errors"
	"fmt"
)

// A Status is the outcome of a request. Every value but OK is also the sentinel
// error for that outcome, on both ends of a connection: errors.Is(err, wire.Barred).
type Status uint16

// The statuses of protocol version 1.
const (
	OK Status = iota
	Internal
	Malformed
	Unsupported
	TooLarge
	Invalid
	Unavailable
	Untrusted
	Forbidden
	BadSignature
	WrongAudience
	WrongHolder
	TokenExpired
	Replayed
	Barred
	NotFound
	NotHolder
	LeaseEnded
	Held
	Exhausted
	Fenced
	Conflict
)

var statusText = []string{
	OK:            "ok",
	Internal:      "internal error",
	Malformed:     "malformed message",
	Unsupported:   "unsupported",
	TooLarge:      "too large",
	Invalid:       "invalid request",
	Unavailable:   "unavailable",
	Untrusted:     "untrusted certificate",
	Forbidden:     "forbidden",
	BadSignature:  "bad signature",
	WrongAudience: "wrong audience",
	WrongHolder:   "wrong holder",
	TokenExpired:  "token expired",
	Replayed:      "token replayed",
	Barred:        "barred by revocation",
	NotFound:      "not found",
	NotHolder:     "not the holder",
	LeaseEnded:    "lease ended",
	Held:          "resource held",
	Exhausted:     "resource exhausted",
	Fenced:        "resource fenced",
	Conflict:      "conflict",
}

func (s Status) Error() string { return enumName(statusText, s) }

// Errorf returns an error that matches s and reads "s: detail".
func Errorf(s Status, format string, args ...any) error {
	return fmt.Errorf("%w: %w", s, fmt.Errorf(format, args...))
}

// StatusOf returns the outermost status in err's chain, or Internal if there is none.
func StatusOf(err error) Status {
	if err == nil {
		return OK
	}
	if s, ok := errors.AsType[Status](err); ok {
		return s
	}
	return Internal
}

// Err returns the error that a reply carries, if any.
func (f Frame) Err() error {
	if f.Status == OK {
		return nil
	}
	return remoteError{f.Status, string(f.Payload)}
}

type remoteError struct {
	status Status
	text   string
}

func (e remoteError) Error() string { return e.text }
func (e remoteError) Unwrap() error { return e.status }

// enumName also names values that only a later release knows.
func enumName[E ~uint8 | ~uint16](names []string, e E) string {
	if int(e) < len(names) && names[e] != "" {
		return names[e]
	}
	return fmt.Sprintf("0x%04x", uint16(e))
}
