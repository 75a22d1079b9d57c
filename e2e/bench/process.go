package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"fabricbios.io/fabricbios/pkg/host"
)

type process struct {
	*exec.Cmd
	in  io.WriteCloser
	out *bufio.Scanner
}

func start(command ...string) process {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stderr = os.Stderr
	p := process{cmd, get(cmd.StdinPipe()), bufio.NewScanner(get(cmd.StdoutPipe()))}
	must(cmd.Start())
	return p
}

func output(cmd *exec.Cmd) []byte {
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		panic(fmt.Sprintf("%q: %v: %s", cmd.Args, err, out))
	}
	return bytes.TrimSpace(out)
}

func shell(script string) []byte { return output(exec.Command("sh", "-ec", script)) }

func awaitEndOfInput() { get(io.Copy(io.Discard, os.Stdin)) }

func (p process) line() []string {
	if !p.out.Scan() {
		panic("a child has ended early")
	}
	return strings.Fields(p.out.Text())
}

func (p process) finish() {
	must(p.in.Close())
	must(p.Wait())
}

func (p process) kill() {
	must(p.Process.Signal(syscall.SIGKILL))
	_ = p.Wait() // It reports the signal.
}

// mebibytes reads VmRSS or VmHWM.
func (p process) mebibytes(key string) float64 {
	_, rest, _ := strings.Cut(get(host.ReadAttr("/proc", strconv.Itoa(p.Process.Pid), "status")), key+":")
	return get(strconv.ParseFloat(strings.Fields(rest)[0], 64)) / 1024
}

func (p process) cpu() time.Duration {
	_, rest, _ := strings.Cut(get(host.ReadAttr("/proc", strconv.Itoa(p.Process.Pid), "stat")), ") ")
	const user, system, tick = 11, 12, 10 * time.Millisecond
	fields := strings.Fields(rest)
	return time.Duration(get(strconv.Atoi(fields[user]))+get(strconv.Atoi(fields[system]))) * tick
}

// parallel has some callers do n jobs between them, and returns how long that took.
func parallel(callers, n int, job func(int)) time.Duration {
	var next atomic.Int64
	var group sync.WaitGroup
	start := time.Now()
	for range callers {
		group.Go(func() {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				job(i)
			}
		})
	}
	group.Wait()
	return time.Since(start)
}

func timeOf(fn func()) time.Duration {
	start := time.Now()
	fn()
	return time.Since(start)
}
