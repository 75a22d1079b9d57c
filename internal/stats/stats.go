// Package stats sums up the samples of a benchmark.
package stats

import (
	"cmp"
	"math"
	"slices"
)

// Quantile returns the smallest sample that at least the share q of them does not exceed.
func Quantile[T cmp.Ordered](samples []T, q float64) T {
	return slices.Sorted(slices.Values(samples))[max(0, int(math.Ceil(q*float64(len(samples))))-1)]
}

// A Ratio is a geometric mean and its 95% confidence interval.
type Ratio struct {
	Mean float64 `json:"mean"`
	Low  float64 `json:"low"`
	High float64 `json:"high"`
}

// studentT has the two-sided 95% points for 1 degree of freedom and up. The last is on the safe side for more.
var studentT = []float64{12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228}

// Compare divides two or more samples by their baselines, pair by pair.
func Compare(samples, baselines []float64) Ratio {
	n := float64(len(samples))
	var sum, squares float64
	for i, sample := range samples {
		x := math.Log(sample / baselines[i])
		sum, squares = sum+x, squares+x*x
	}
	mean := sum / n
	margin := studentT[min(len(samples)-2, len(studentT)-1)] * math.Sqrt(max(0, squares-sum*mean)/(n-1)/n)
	return Ratio{math.Exp(mean), math.Exp(mean - margin), math.Exp(mean + margin)}
}
