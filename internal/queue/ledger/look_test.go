package ledger

import (
	"fmt"
	"testing"
)

// BenchmarkLook is what the first of 250 like waiters does each time that it wakes.
func BenchmarkLook(b *testing.B) {
	l, r := newLedger(b), Request{Devices: gpus(24 * GiB), Whole: true}
	take(b, l, r)
	var first *Queue
	for i := range 250 {
		q := l.newQueue(true)
		b.Cleanup(q.Close)
		r.ID = fmt.Sprint(i)
		q.Set([]Request{r})
		q.step()
		if first == nil {
			first = q
		}
	}
	b.ReportAllocs()
	for b.Loop() {
		first.step()
	}
}
