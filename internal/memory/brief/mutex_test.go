package brief

import (
	"runtime"
	"sync"
	"testing"
)

// Without -race this runs the assembly, and with it the detector checks the ordering.
func TestBriefAndLongHoldersExcludeEachOther(t *testing.T) {
	const holders, rounds = 8, 20_000
	var l Mutex
	var sum int
	var wg sync.WaitGroup
	for range holders {
		wg.Go(func() {
			for i := range rounds {
				take, give := l.Enter, l.Leave
				if i%7 == 0 {
					take, give = l.Lock, l.Unlock
				}
				take()
				before := sum
				if i%500 == 0 {
					runtime.Gosched() // as if preempted
				}
				sum = before + 1
				give()
			}
		})
	}
	wg.Wait()
	if sum != holders*rounds {
		t.Errorf("the holders counted to %d; want %d", sum, holders*rounds)
	}
}
