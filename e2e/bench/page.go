package main

import (
	"encoding/json"
	"fmt"
	"html"
	"math"
	"os"
	"path/filepath"
	"strings"

	"fabricbios.io/fabricbios/internal/stats"
)

// publish writes a make target's samples and plot, and replaces what stands between its two marks in the page.
func publish(target string, samples any, text, svg string) {
	begin, end := "<!-- make "+target+" -->\n", "<!-- end -->\n"
	must(os.WriteFile(filepath.Join(*docsDir, "evidence", target+".json"), append(get(json.Marshal(samples)), '\n'), 0o644))
	must(os.WriteFile(filepath.Join(*docsDir, "evidence", target+".svg"), []byte(svg), 0o644))
	path := filepath.Join(*docsDir, "evidence.md")
	before, rest, begins := strings.Cut(string(get(os.ReadFile(path))), begin)
	_, after, ends := strings.Cut(rest, end)
	if !begins || !ends {
		panic(path + " has lost its marks")
	}
	must(os.WriteFile(path, []byte(before+begin+text+end+after), 0o644))
}

// table takes its heading from the first line.
func table(lines [][]string) string {
	var text strings.Builder
	for i, cells := range lines {
		if fmt.Fprintf(&text, "| %s |\n", strings.Join(cells, " | ")); i == 0 {
			fmt.Fprintf(&text, "%s|\n", strings.Repeat("|---", len(cells)))
		}
	}
	return text.String()
}

type mark struct {
	label  string
	ratio  stats.Ratio
	target float64
}

// plot has a logarithmic axis from its first tick to its last.
func plot(marks []mark, ticks ...float64) string {
	const left, width, pitch = 300.0, 440.0, 26
	first, last := ticks[0], ticks[len(ticks)-1]
	x := func(factor float64) float64 {
		return left + width*math.Log(min(max(factor, first), last)/first)/math.Log(last/first)
	}
	var svg strings.Builder
	bottom := pitch * (len(marks) + 1)
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="780" height="%d" font-family="sans-serif" font-size="12"><rect width="100%%" height="100%%" fill="white"/>`+"\n", bottom+44)
	for _, tick := range ticks {
		fmt.Fprintf(&svg, `<path d="M%.0f 10V%d" stroke="#ccc"/><text x="%[1]f" y="%[3]d" text-anchor="middle">%v</text>`+"\n", x(tick), bottom, bottom+14, tick)
	}
	for i, m := range marks {
		y := pitch * (i + 1)
		fmt.Fprintf(&svg, `<text x="%.0f" y="%d" text-anchor="end">%s</text>`, left-10, y+4, html.EscapeString(m.label))
		fmt.Fprintf(&svg, `<path d="M%.1f %dv16" stroke="#c33" stroke-width="2"/>`, x(m.target), y-8)
		fmt.Fprintf(&svg, `<path d="M%.1f %dH%.1f" stroke="#036" stroke-width="2"/><circle cx="%.1f" cy="%[2]d" r="4" fill="#036"/>`+"\n", x(m.ratio.Low), y, x(m.ratio.High), x(m.ratio.Mean))
	}
	fmt.Fprintf(&svg, `<text x="%.0f" y="%d" text-anchor="middle">times better than the baseline, with its 95%% interval; the red mark is the target</text></svg>`+"\n", left+width/2, bottom+34)
	return svg.String()
}
