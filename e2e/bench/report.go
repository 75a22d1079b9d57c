package main

import (
	"encoding/json"
	"fmt"
	"html"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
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
	if j := r.judged(); r.Baseline != "" {
		cells[2] = r.Baseline + ": " + median(r.Baselines)
		cells[3] = fmt.Sprintf("%s (%s to %s)", rounded(j.Mean), rounded(j.Low), rounded(j.High))
	}
	if r.AtLeast > 0 {
		cells[4] = "≥ " + rounded(r.AtLeast) + ", " + r.verdict()
	} else if r.AtMost > 0 {
		cells[4] = "≤ " + rounded(r.AtMost) + ", " + r.verdict()
	}
	return cells
}

type report struct {
	Machine string `json:"machine"`
	Rows    []row  `json:"rows"`
}

func newReport() report {
	_, model, _ := strings.Cut(get(host.ReadAttr("/proc/cpuinfo")), "model name\t: ")
	model, _, _ = strings.Cut(model, "\n")
	kernel, _, _ := strings.Cut(get(host.ReadAttr("/proc/sys/kernel/osrelease")), "-")
	etcd := strings.Fields(*etcdCmd)
	version := strings.Fields(string(get(exec.Command(etcd[0], append(etcd[1:], "--version")...).Output())))[2]
	return report{Machine: fmt.Sprintf("%d cores of %s, Linux %s, %s, etcd %s", runtime.NumCPU(), model, kernel, runtime.Version(), version)}
}

// write replaces what stands between the page's two marks.
func (r report) write(dir string) {
	const begin, end = "<!-- make bench -->\n", "<!-- end -->\n"
	must(os.WriteFile(filepath.Join(dir, "evidence/bench.json"), append(get(json.MarshalIndent(r, "", " ")), '\n'), 0o644))
	must(os.WriteFile(filepath.Join(dir, "evidence/bench.svg"), []byte(r.plot()), 0o644))
	var table strings.Builder
	fmt.Fprintf(&table, "On %s:\n\n| Measure | Ours | Baseline | Ratio (95%%) | Target |\n|---|---|---|---|---|\n", r.Machine)
	for _, row := range r.Rows {
		fmt.Fprintf(&table, "| %s |\n", strings.Join(row.cells(), " | "))
	}
	path := filepath.Join(dir, "evidence.md")
	before, rest, begins := strings.Cut(string(get(os.ReadFile(path))), begin)
	_, after, ends := strings.Cut(rest, end)
	if !begins || !ends {
		panic(path + " has lost its marks")
	}
	must(os.WriteFile(path, []byte(before+begin+table.String()+end+after), 0o644))
}

// plot shows by what factor each ratio is better than its baseline, on a logarithmic axis.
func (r report) plot() string {
	const left, decade, pitch = 300.0, 110.0, 26
	rows := slices.DeleteFunc(slices.Clone(r.Rows), func(r row) bool { return r.Baseline == "" })
	x := func(factor float64) float64 { return left + decade*(1+math.Log10(factor)) }
	var svg strings.Builder
	bottom := pitch * (len(rows) + 1)
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="780" height="%d" font-family="sans-serif" font-size="12"><rect width="100%%" height="100%%" fill="white"/>`+"\n", bottom+44)
	for _, factor := range []float64{0.1, 1, 10, 100, 1000} {
		fmt.Fprintf(&svg, `<path d="M%.0f 10V%d" stroke="#ccc"/><text x="%[1]f" y="%[3]d" text-anchor="middle">%v</text>`+"\n", x(factor), bottom, bottom+14, factor)
	}
	for i, row := range rows {
		j, y, target := row.judged(), pitch*(i+1), row.AtLeast
		if target == 0 {
			j, target = stats.Ratio{Mean: 1 / j.Mean, Low: 1 / j.High, High: 1 / j.Low}, 1/row.AtMost
		}
		fmt.Fprintf(&svg, `<text x="%.0f" y="%d" text-anchor="end">%s</text>`, left-10, y+4, html.EscapeString(row.Measure))
		fmt.Fprintf(&svg, `<path d="M%.1f %dv16" stroke="#c33" stroke-width="2"/>`, x(target), y-8)
		fmt.Fprintf(&svg, `<path d="M%.1f %dH%.1f" stroke="#036" stroke-width="2"/><circle cx="%.1f" cy="%[2]d" r="4" fill="#036"/>`+"\n", x(j.Low), y, x(j.High), x(j.Mean))
	}
	fmt.Fprintf(&svg, `<text x="%.0f" y="%d" text-anchor="middle">times better than the baseline, with its 95%% interval; the red mark is the target</text></svg>`+"\n", x(10), bottom+34)
	return svg.String()
}
