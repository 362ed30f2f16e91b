package berth

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/internal/text"
)

// Cleanup is [Free], followed by a garbage collection and by emptying the cache of each
// device that the tensors were on. The report calls a tensor without a name by its path.
func Cleanup(vs ...any) (Report, error) {
	var c cleaning
	for _, v := range vs {
		err := eachHolding(v, func(*Tensor) {}, c.close)
		c.err = appendError(c.err, err)
		for path, t := range Tensors(v) {
			if t.valid() {
				_, last, err := t.free()
				c.note(t.ref, path, last, err)
			}
		}
	}
	return c.finish()
}

// A cleaning gathers the report of a Cleanup.
type cleaning struct {
	report  Report
	handles []*Handle
	seen    map[*storage]TensorInfo // by its first reference to be freed
	err     error
}

// close closes a Holder. Its device is not known, so the report names none.
func (c *cleaning) close(h Holder) {
	n := h.MemoryHeld()
	c.err = appendError(c.err, h.Close())
	if n > 0 {
		c.report.Freed = append(c.report.Freed, TensorInfo{Name: fmt.Sprintf("%T", h), DType: Uint8, Shape: []int{int(n)}, Bytes: n})
		c.report.Bytes += n
	}
}

// note records that r was freed, and whether it was its storage's last reference.
func (c *cleaning) note(r *ref, path string, last bool, err error) {
	c.err = appendError(c.err, err)
	if h := r.st.home.Load(); !slices.Contains(c.handles, h) {
		c.handles = append(c.handles, h)
	}
	info, ok := c.seen[r.st]
	if !ok {
		info = r.info()
		info.Name = cmp.Or(info.Name, path)
	}
	switch {
	case last:
		c.report.Freed = append(c.report.Freed, info)
		c.report.Bytes += info.Bytes
	case c.seen == nil:
		c.seen = map[*storage]TensorInfo{r.st: info}
	default:
		c.seen[r.st] = info
	}
}

func (c *cleaning) finish() (Report, error) {
	collectGarbage()
	c.report.After = map[Device]Stats{}
	for _, h := range c.handles {
		if !h.isClosed() {
			c.err = appendError(c.err, h.EmptyCache())
		}
		c.report.After[h.device] = h.Stats()
	}
	return c.report, c.err
}

// TensorInfo describes a tensor without keeping it alive.
type TensorInfo struct {
	Name   string
	Device Device
	DType  DType
	Shape  []int
	Bytes  Size      // of its whole storage
	Stack  []uintptr // where that was made, for runtime.CallersFrames; nil without Config.RecordStacks
}

// String gives one line, as in `"w" float32[256,1024], 1.0 MiB on cpu`.
func (i TensorInfo) String() string {
	s := fmt.Sprintf("%v%s, %s on %s", i.DType, text.Shape(i.Shape), i.Bytes, i.Device)
	if i.Name != "" {
		s = fmt.Sprintf("%q %s", i.Name, s)
	}
	return s
}

// A Report says what a clean-up did.
type Report struct {
	// Freed has one entry for each storage that lost its last tensor. So tied tensors
	// count once, and one that has a view left does not count.
	Freed    []TensorInfo
	Bytes    Size             // the sum over Freed
	Excluded []string         // the names that were spared
	After    map[Device]Stats // of each device touched, once its cache was emptied
}

// String returns a table of what was freed, then the totals, what is still allocated,
// and what was excluded.
func (r Report) String() string {
	var b strings.Builder
	if len(r.Freed) > 0 {
		table := text.Table{Header: []string{"NAME", "DEVICE", "DTYPE", "SHAPE", "SIZE"}, Right: []int{4}}
		for _, t := range r.Freed {
			table.Add(cmp.Or(t.Name, "-"), t.Device.String(), t.DType.String(), text.Shape(t.Shape), t.Bytes.String())
		}
		b.WriteString(table.String())
	}
	fmt.Fprintf(&b, "freed %s, %s\n", text.Count(len(r.Freed), "tensor"), r.Bytes)
	for _, d := range slices.SortedFunc(maps.Keys(r.After), compareDevices) {
		s := r.After[d]
		fmt.Fprintf(&b, "still allocated on %s: %s, %s\n", d, text.Count(s.Tensors, "tensor"), s.Live+s.Spilled)
	}
	if len(r.Excluded) > 0 {
		fmt.Fprintf(&b, "excluded: %s\n", text.Safe(strings.Join(r.Excluded, ", ")))
	}
	return b.String()
}
