package host

import "strconv"

// Capacities are what an operator says that links can carry, in bits a second, by name.
type Capacities map[string]uint64

// Of returns a link's stated capacity, or else its speed. It is zero if neither is known.
func (c Capacities) Of(link string) uint64 {
	if stated, ok := c[link]; ok {
		return stated
	}
	text, _ := ReadAttr("/sys/class/net", link, "speed") // It is unreadable, or -1, if not known.
	if mbps, err := strconv.ParseUint(text, 10, 31); err == nil {
		return mbps * 1e6
	}
	return 0
}
