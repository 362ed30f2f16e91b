package berth

import (
	"errors"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

func TestLongLivedScopeStaysSmall(t *testing.T) {
	s := NewScope(testenv.Must(Default().Handle(CPU())))
	defer s.Close()
	x := testenv.Must(s.Empty(Uint8, 8))
	for range 2000 {
		err := errors.Join(testenv.Must(s.Empty(Uint8, 8)).Free(), NewScope(s).Close(), s.Keep(x), s.Track("x", x))
		if err != nil {
			t.Fatal(err)
		}
	}
	if n := cap(s.held.entries) + cap(s.held.children) + cap(s.held.tracked["x"]); n > 128 {
		t.Errorf("the scope keeps %d records for one tensor", n)
	}
}
