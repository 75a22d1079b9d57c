package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"fabricbios.io/fabricbios/internal/compute"
)

const workloadCommand = "workload"

// A report says that the GPU has just done something. The second one has the speeds, in bytes a second.
type report struct {
	At             time.Time
	Kernel, Upload float64
}

// work is the workload's own process. It goes on until it is killed.
func work(duration time.Duration) error {
	gpu, err := compute.OpenCUDA("libcuda.so.1", "")
	if err != nil {
		return err
	}
	w, err := gpu.NewWorkload()
	if err != nil {
		return err
	}
	out := json.NewEncoder(os.Stdout)
	if err := errors.Join(out.Encode(report{At: time.Now()}), w.Verify()); err != nil {
		return err
	}
	kernel, kernelErr := speed(w.Run, duration)
	upload, err := speed(w.Upload, duration)
	for err = errors.Join(err, kernelErr); err == nil; {
		err = errors.Join(out.Encode(report{time.Now(), kernel, upload}), w.Run())
	}
	return err
}

func speed(operation func() error, duration time.Duration) (float64, error) {
	start := time.Now()
	for n := 1.0; ; n++ {
		if err := operation(); err != nil || time.Since(start) >= duration {
			return n * compute.WorkloadSize / time.Since(start).Seconds(), err
		}
	}
}

// A workload is that process as its parent sees it.
type workload struct {
	first, measured report
	// last is set once ended is closed.
	last  report
	ended chan struct{}
	// stop kills it, waits, and removes its cgroup.
	stop func() error
}

// startWorkload returns once the speeds are measured. With a pod, it runs in a new cgroup below that.
func (c *check) startWorkload(ctx context.Context, pod string) (*workload, error) {
	ctx, kill := context.WithCancel(ctx)
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "/proc/self/exe", workloadCommand, c.duration.String())
	cmd.Env, cmd.Stderr = append(os.Environ(), "CUDA_VISIBLE_DEVICES="+c.gpu.ID.Name()), &stderr
	stdout, container, err := start(cmd, pod)
	if err != nil {
		kill()
		return nil, errors.Join(err, os.RemoveAll(container))
	}
	w := &workload{ended: make(chan struct{})}
	w.stop = sync.OnceValue(func() error {
		kill()
		<-w.ended
		return os.RemoveAll(container)
	})
	reports := json.NewDecoder(stdout)
	err = errors.Join(reports.Decode(&w.first), reports.Decode(&w.measured))
	go func() {
		defer close(w.ended)
		w.last = w.measured
		for next := w.last; reports.Decode(&next) == nil; {
			w.last = next
		}
		_ = cmd.Wait() // It never ends well.
	}()
	if err != nil {
		err = w.stop()
		return w, errors.Join(fmt.Errorf("the workload ended with %v: %s", cmd.ProcessState, bytes.TrimSpace(stderr.Bytes())), err)
	}
	return w, nil
}

func start(cmd *exec.Cmd, pod string) (stdout io.Reader, container string, err error) {
	if pod != "" {
		if container, err = os.MkdirTemp(pod, "container-"); err != nil {
			return nil, "", err
		}
		dir, err := os.Open(container)
		if err != nil {
			return nil, container, err
		}
		defer dir.Close()
		cmd.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(dir.Fd())}
	}
	if stdout, err = cmd.StdoutPipe(); err == nil {
		err = cmd.Start()
	}
	return stdout, container, err
}
