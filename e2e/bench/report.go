package main

import (
	"fmt"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"

	"fabricbios.io/fabricbios/internal/stats"
	"fabricbios.io/fabricbios/pkg/host"
)

// A row is one measure. With a baseline, its target is for the ratio, and otherwise for the figure.
type row struct {
	Measure   string    `json:"measure"`
	Unit      string    `json:"unit"`
	Samples   []float64 `json:"samples"`
	Baseline  string    `json:"baseline,omitempty"`
	Baselines []float64 `json:"baselines,omitempty"`
	AtLeast   float64   `json:"atLeast,omitempty"`
	AtMost    float64   `json:"atMost,omitempty"`
}

func figure(measure string, value float64, unit string, atMost float64) row {
	return row{Measure: measure, Unit: unit, Samples: []float64{value}, AtMost: atMost}
}

func (r *row) add(sample, baseline float64) {
	r.Samples, r.Baselines = append(r.Samples, sample), append(r.Baselines, baseline)
}

// judged returns what the target is for.
func (r *row) judged() stats.Ratio {
	if r.Baseline == "" {
		return stats.Ratio{Mean: r.Samples[0], Low: r.Samples[0], High: r.Samples[0]}
	}
	return stats.Compare(r.Samples, r.Baselines)
}

func (r *row) meets(value float64) bool {
	return value >= r.AtLeast && (r.AtMost == 0 || value <= r.AtMost)
}

func (r *row) verdict() string {
	switch j := r.judged(); {
	case r.meets(j.Low) != r.meets(j.High):
		return "within the noise"
	case r.meets(j.Mean):
		return "met"
	default:
		return "**missed**"
	}
}

// rounded keeps three digits.
func rounded(x float64) string {
	return strconv.FormatFloat(get(strconv.ParseFloat(strconv.FormatFloat(x, 'g', 3, 64), 64)), 'f', -1, 64)
}

func (r *row) cells() []string {
	median := func(samples []float64) string {
		return strings.Replace(rounded(stats.Quantile(samples, 0.5))+" "+r.Unit, " /", "/", 1)
	}
	cells := []string{r.Measure, median(r.Samples), "", "", ""}
	if r.Baseline != "" {
		cells[2], cells[3] = r.Baseline+": "+median(r.Baselines), r.ratio()
	}
	if r.AtLeast > 0 {
		cells[4] = "≥ " + rounded(r.AtLeast) + ", " + r.verdict()
	} else if r.AtMost > 0 {
		cells[4] = "≤ " + rounded(r.AtMost) + ", " + r.verdict()
	}
	return cells
}

func (r *row) ratio() string {
	j := r.judged()
	return fmt.Sprintf("%s (%s to %s)", rounded(j.Mean), rounded(j.Low), rounded(j.High))
}

// mark shows by what factor the ratio is better than its baseline.
func (r *row) mark() mark {
	j := r.judged()
	if r.AtLeast == 0 {
		return mark{r.Measure, stats.Ratio{Mean: 1 / j.Mean, Low: 1 / j.High, High: 1 / j.Low}, 1 / r.AtMost}
	}
	return mark{r.Measure, j, r.AtLeast}
}

type report struct {
	Machine string `json:"machine"`
	Rows    []row  `json:"rows"`
}

func hardware() string {
	_, model, _ := strings.Cut(get(host.ReadAttr("/proc/cpuinfo")), "model name\t: ")
	model, _, _ = strings.Cut(model, "\n")
	return fmt.Sprintf("%d cores of %s", runtime.NumCPU(), model)
}

func kernel() string {
	release := get(host.ReadAttr("/proc/sys/kernel/osrelease"))
	return "Linux " + regexp.MustCompile(`^[0-9.]+`).FindString(release)
}

func newReport() report {
	etcd := strings.Fields(*etcdCmd)
	version := strings.Fields(string(get(exec.Command(etcd[0], append(etcd[1:], "--version")...).Output())))[2]
	return report{Machine: fmt.Sprintf("%s, %s, %s, etcd %s", hardware(), kernel(), runtime.Version(), version)}
}

func (r report) write() {
	lines := [][]string{{"Measure", "Ours", "Baseline", "Ratio (95%)", "Target"}}
	var marks []mark
	for _, row := range r.Rows {
		if lines = append(lines, row.cells()); row.Baseline != "" {
			marks = append(marks, row.mark())
		}
	}
	publish("bench", r, "On "+r.Machine+":\n\n"+table(lines), plot(marks, 0.1, 1, 10, 100, 1000))
}
