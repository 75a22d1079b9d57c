// fabricctl is the operator's tool.
package main

import (
	"fabricbios.io/fabricbios/internal/cli"
	"fabricbios.io/fabricbios/internal/ctl"
)

func main() { cli.Main(ctl.Command()) }
