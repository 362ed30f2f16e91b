package virtual

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/testenv"
)

const mib = 1 << 20

func open(d *Device) *context { return testenv.Must(d.Open()).(*context) }

func TestBytesMatchAPlainSlice(t *testing.T) {
	const n = 3*chunkSize + 17
	c, r := open(New(0, mib)), rand.New(rand.NewPCG(1, 2))
	a, want := testenv.Must(c.Alloc(n)), bytes.Repeat([]byte{fresh}, n)
	for range 300 {
		lo := r.IntN(n)
		part := want[lo : lo+r.IntN(n-lo+1)>>r.IntN(12)]
		var err error
		if value := byte(r.IntN(4)); value == 3 {
			clear(part)
			err = c.Zero(a+driver.Addr(lo), int64(len(part)))
		} else {
			copy(part, bytes.Repeat([]byte{value}, len(part)))
			err = c.Write(a+driver.Addr(lo), part)
		}
		got := make([]byte, n)
		if err = errors.Join(err, c.Read(got, a)); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("wrong after changing %d bytes at %d: %v", len(part), lo, err)
		}
	}
}

func TestUntouchedAndZeroedMemoryHoldsNoChunks(t *testing.T) {
	c := open(New(0, 80<<30))
	a := testenv.Must(c.Alloc(80 << 30))
	if err := errors.Join(c.Zero(a, 1<<30), c.Write(a+1<<30, make([]byte, mib)), c.Write(a+70<<30, []byte{1})); err != nil {
		t.Fatal(err)
	}
	held := 0
	for _, chunk := range c.regions[0].data {
		if chunk != nil {
			held++
		}
	}
	if held != 1 {
		t.Errorf("%d chunks hold one byte", held)
	}
}

func TestMisuseIsAnError(t *testing.T) {
	c := open(New(0, 64*mib))
	block, base := testenv.Must(c.Alloc(100)), testenv.Must(c.Reserve(8*mib))
	mapped, spare := testenv.Must(c.NewPage(4*mib)), testenv.Must(c.NewPage(2*mib))
	if err := c.Map(base, []driver.Page{mapped}); err != nil {
		t.Fatal(err)
	}
	testenv.Must(c.StartWrite(base, testenv.Must(c.Staging(8))))
	_, unstaged := c.StartWrite(block, make([]byte, 8))
	for what, err := range map[string]error{
		"writing past a block":        c.Write(block, make([]byte, 101)),
		"reading an unmapped page":    c.Read(make([]byte, 2), base+4*mib-1),
		"freeing the middle":          c.Free(block + 1),
		"freeing a page as a block":   c.Free(base),
		"mapping over a page":         c.Map(base+2*mib, []driver.Page{spare}),
		"mapping outside a range":     c.Map(base+8*mib, []driver.Page{spare}),
		"mapping a page twice":        c.Map(base+4*mib, []driver.Page{spare, spare}),
		"unmapping half a page":       c.Unmap(base, 2*mib),
		"unmapping under a copy":      c.Unmap(base, 4*mib),
		"unreserving a mapped range":  c.Unreserve(base),
		"copying from unstaged bytes": unstaged,
		"waiting for no event":        c.Wait(99),
	} {
		if err == nil {
			t.Errorf("%s succeeded", what)
		}
	}
	if _, err := c.Alloc(1); c.Close() != nil || err != nil || !errors.Is(c.Sync(), errClosed) {
		t.Error("the context should work until it is closed, and not after")
	}
}

func TestOccupy(t *testing.T) {
	d := New(0, 10*mib)
	c := open(d)
	release := d.Occupy(8 * mib)
	if _, err := c.Alloc(3 * mib); !errors.Is(err, driver.ErrOutOfMemory) {
		t.Errorf("got %v; want out of memory", err)
	}
	release()
	release()
	testenv.Must(c.Alloc(3 * mib))
	if total, free, _ := d.Memory(); total != 10*mib || free != 7*mib {
		t.Errorf("%d free of %d", free, total)
	}
}

func TestFailAfter(t *testing.T) {
	d, boom := New(0, mib), errors.New("boom")
	c := open(d)
	d.FailAfter(2, boom)
	for i := range 4 {
		_, _, _ = d.Memory()
		if _, err := c.Alloc(1); errors.Is(err, boom) != (i == 2) {
			t.Errorf("call %d: %v", i, err)
		}
	}
	if d.Usage().Bytes != 3 || d.Calls() != 9 {
		t.Errorf("%+v after %d calls", d.Usage(), d.Calls())
	}
}

func TestStall(t *testing.T) {
	d := New(0, mib)
	c := open(d)
	before := testenv.Must(c.Record(1))
	resume := d.Stall(1)
	during, elsewhere := testenv.Must(c.Record(1)), testenv.Must(c.Record(2))
	if !testenv.Must(c.Done(before)) || testenv.Must(c.Done(during)) || !testenv.Must(c.Done(elsewhere)) {
		t.Error("only the event recorded on the stalled stream should be pending")
	}
	go resume()
	if err := errors.Join(c.Wait(during), c.Sync()); err != nil || !testenv.Must(c.Done(during)) {
		t.Errorf("not done after waiting: %v", err)
	}
}
