package stored

// Gathering puts a strided view into C order without holding its record.
//
// A view is a box: a length and two steps (in the file, in the result) for each
// dimension. The box is halved across its widest step until the stretch of file
// under it fits a window, so the file is read in rising order and once, unless
// the view overlaps itself. Inside a window the box is halved across its longest
// side until it fits the processor's cache, which keeps a transposition fast.

const (
	window  = 4 << 20  // bytes of the file held at once
	minRead = 16 << 10 // skipping less than this saves nothing
	tile    = 2048     // elements copied in plain loops
)

type dim struct{ n, src, dst int } // steps are in bytes

type gatherer struct {
	t    *Tensor
	dst  []byte
	from cursor
	buf  []byte
	size int // of an element
	box  []dim
}

// gather writes the elements of the view t, which has some, to dst at the given
// strides, in elements.
func gather(dst []byte, dstStrides []int, t *Tensor, c *Checker) error {
	g := gatherer{t: t, dst: dst, from: cursor{record: t.record}, size: int(t.DType.Size())}
	srcStrides := t.strides
	if srcStrides == nil {
		srcStrides = CStrides(t.Shape)
	}
	for i, n := range t.Shape {
		g.addDimension(dim{n, srcStrides[i] * g.size, dstStrides[i] * g.size})
	}
	if len(g.box) == 0 || g.box[len(g.box)-1].dst != g.size {
		g.box = append(g.box, dim{1, g.size, g.size}) // the innermost loop writes neighbours
	}
	span, _ := g.measure()
	g.buf = make([]byte, min(span, window))
	if err := g.read(0, int(t.offset)); err != nil {
		return err
	}
	return g.from.report(c)
}

// addDimension adds an inner dimension to the box, or merges it with the last one.
func (g *gatherer) addDimension(d dim) {
	last := len(g.box) - 1
	switch {
	case d.n == 1:
	case last >= 0 && g.box[last].src == d.n*d.src && g.box[last].dst == d.n*d.dst:
		g.box[last] = dim{g.box[last].n * d.n, d.src, d.dst}
	default:
		g.box = append(g.box, d)
	}
}

// measure returns the bytes of file under the box, and the elements in it.
func (g *gatherer) measure() (span, elements int) {
	span, elements = g.size, 1
	for _, d := range g.box {
		span += (d.n - 1) * d.src
		elements *= d.n
	}
	return span, elements
}

// read fills the box whose corner is at dst in the result and src in the record.
func (g *gatherer) read(dst, src int) error {
	span, elements := g.measure()
	if g.isOneRead(span, elements) {
		if err := g.from.readAt(g.buf[:span], int64(src)); err != nil {
			return err
		}
		g.t.Fix.Apply(g.buf[:span], g.t.DType)
		g.copyBox(dst, 0, elements)
		return nil
	}
	d := g.widest()
	n := d.n
	defer func() { d.n = n }()
	d.n = n / 2
	if err := g.read(dst, src); err != nil {
		return err
	}
	d.n = n - n/2
	return g.read(dst+n/2*d.dst, src+n/2*d.src)
}

// isOneRead reports whether the box fits the window, and has no gaps worth skipping.
func (g *gatherer) isOneRead(span, elements int) bool {
	switch {
	case span <= minRead:
		return true
	case span > window:
		return false
	}
	return span <= 8*elements*g.size || g.widest().src <= minRead
}

// widest returns the dimension with the largest step in the file, of those that
// can be halved.
func (g *gatherer) widest() (best *dim) {
	for i := range g.box {
		if d := &g.box[i]; d.n > 1 && (best == nil || d.src > best.src) {
			best = d
		}
	}
	return best
}

// copyBox is read for a box that lies in g.buf.
func (g *gatherer) copyBox(dst, src, elements int) {
	inner := g.box[len(g.box)-1]
	if elements <= tile || inner.src == g.size {
		g.copyLoops(dst, src, g.box)
		return
	}
	d := &g.box[0]
	for i := range g.box {
		if g.box[i].n > d.n {
			d = &g.box[i]
		}
	}
	n := d.n
	d.n = n / 2
	g.copyBox(dst, src, elements/n*d.n)
	d.n = n - n/2
	g.copyBox(dst+n/2*d.dst, src+n/2*d.src, elements/n*d.n)
	d.n = n
}

func (g *gatherer) copyLoops(dst, src int, box []dim) {
	d := box[0]
	if len(box) == 1 {
		copyLine(g.dst[dst:dst+d.n*g.size], g.buf[src:], d.src, g.size)
		return
	}
	for i := range d.n {
		g.copyLoops(dst+i*d.dst, src+i*d.src, box[1:])
	}
}

// copyLine fills dst with elements that lie step bytes apart in src.
func copyLine(dst, src []byte, step, size int) {
	switch {
	case step == size:
		copy(dst, src)
	case size == 1:
		for i := range dst {
			dst[i] = src[i*step]
		}
	case size == 2:
		for at := 0; len(dst) >= 2; dst, at = dst[2:], at+step {
			*(*[2]byte)(dst) = [2]byte(src[at:])
		}
	case size == 4:
		for at := 0; len(dst) >= 4; dst, at = dst[4:], at+step {
			*(*[4]byte)(dst) = [4]byte(src[at:])
		}
	case size == 8:
		for at := 0; len(dst) >= 8; dst, at = dst[8:], at+step {
			*(*[8]byte)(dst) = [8]byte(src[at:])
		}
	default:
		for at := 0; len(dst) >= size; dst, at = dst[size:], at+step {
			copy(dst[:size], src[at:])
		}
	}
}
