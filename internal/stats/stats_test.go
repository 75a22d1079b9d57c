package stats_test

import (
	"math"
	"testing"

	"github.com/google/go-cmp/cmp/cmpopts"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/stats"
)

func TestQuantile(t *testing.T) {
	samples := []int{4, 1, 3, 2}
	check.Equal(t, []int{stats.Quantile(samples, 0), stats.Quantile(samples, 0.5), stats.Quantile(samples, 0.99)}, []int{1, 2, 4})
}

// The logarithms of the ratios are 0, 1 and 2, whose standard deviation is 1.
func TestCompare(t *testing.T) {
	margin := 4.303 / math.Sqrt(3)
	check.Equal(t, stats.Compare([]float64{5, 2 * math.E, math.E * math.E}, []float64{5, 2, 1}),
		stats.Ratio{Mean: math.E, Low: math.Exp(1 - margin), High: math.Exp(1 + margin)}, cmpopts.EquateApprox(1e-9, 0))
}
