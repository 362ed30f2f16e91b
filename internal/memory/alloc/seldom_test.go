package alloc

import (
	"testing"
	"time"
)

func TestSeldomKeepsOnlyARecentRoomyAnswer(t *testing.T) {
	var free int64
	clock := time.Unix(1, 0)
	memory := Seldom(func() (int64, int64, error) { return 100, free, nil }, func() time.Time { return clock })
	for i, step := range []struct {
		wait       time.Duration
		free, want int64
	}{
		{0, 90, 90},
		{time.Millisecond, 20, 90},
		{time.Second, 20, 20},
		{0, 10, 10},
	} {
		clock, free = clock.Add(step.wait), step.free
		if _, got, err := memory(); got != step.want || err != nil {
			t.Errorf("step %d: %d free, %v; want %d", i, got, err, step.want)
		}
	}
}
