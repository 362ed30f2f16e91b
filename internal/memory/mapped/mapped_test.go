package mapped

import (
	"errors"
	"os"
	"testing"
	"unsafe"

	"github.com/berth/berth/internal/testenv"
)

type checker struct {
	err    error
	closed bool
}

func (c *checker) Check([]byte, int64, int64) error { return c.err }
func (c *checker) Close() error                     { c.closed = true; return nil }

func TestGuard(t *testing.T) {
	const size = 1 << 20
	file := testenv.Must(os.Create(t.TempDir() + "/a"))
	defer file.Close()
	testenv.Must(file.WriteAt([]byte{7}, size-1))
	c := new(checker)
	m := testenv.Must(Map(file, size, c))
	data := unsafe.Slice((*byte)(m.start), size)
	var last byte
	touch := func() error { last = data[size-1]; return nil }

	if err := Guard(m.Addr(), size, touch); err != nil || last != 7 {
		t.Errorf("a whole file gives %d, %v", last, err)
	}
	if Contains(m.Addr()+size) || !Contains(m.Addr()+size-1) {
		t.Error("the mapping has the wrong end")
	}
	if err := file.Truncate(0); err != nil {
		t.Fatal(err)
	}
	if err := Guard(m.Addr(), size, touch); !errors.Is(err, errUnreadable) {
		t.Errorf("a fault gives %v", err)
	}
	changed := errors.New("changed")
	if err := Guard(m.Addr(), size, func() error { c.err = changed; return touch() }); !errors.Is(err, changed) {
		t.Errorf("a fault that the checker can explain gives %v", err)
	}

	c.err = nil
	func() {
		defer func() {
			if reason := recover(); reason != "mine" {
				t.Errorf("the caller's own panic became %v", reason)
			}
		}()
		_ = Guard(m.Addr(), size, func() error { panic("mine") })
	}()

	m.Release()
	if _ = touch(); last != 0 || !c.closed || Contains(m.Addr()) {
		t.Errorf("after the last user the byte is %d, and closed is %v", last, c.closed)
	}
}
