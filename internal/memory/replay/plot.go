package replay

import (
	"bytes"
	"encoding/xml"
	"fmt"
	"io"

	"github.com/berth/berth/internal/memory/trace"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

// The picture, and the box in it that holds the curves, in pixels.
const (
	plotWidth, plotHeight = 960, 440
	boxLeft, boxRight     = 80, 930
	boxTop, boxBottom     = 70, 390
)

// A curve is the most bytes in each of up to boxRight-boxLeft equal stretches of
// the trace. Keeping the most means that no peak is lost.
type curve struct {
	label, color string
	filled       bool
	bytes        []int64
}

// Plot draws live and reserved memory over the first pass of one thread, as SVG.
// For a snapshot it also draws what PyTorch reserved.
func Plot(w io.Writer, title string, t *trace.Trace, o Options) error {
	curves, err := sample(t, o)
	if err != nil {
		return err
	}
	var top int64
	for _, c := range curves {
		top = max(top, c.peak())
	}
	step := int64(1)
	for top > 8*step {
		step *= 2
	}
	top = max((top+step-1)/step*step, 1)

	var b bytes.Buffer
	if err := xml.EscapeText(&b, []byte(text.Truncate(text.Safe(title), 90))); err != nil {
		return err
	}
	title = b.String()
	b.Reset()
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %[1]d %[2]d" width="%[1]d" height="%[2]d"
 role="img" font-family="sans-serif" font-size="13" fill="#333">
<title>Live and reserved memory: %[3]s</title>
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="%[4]d" y="26" font-size="16" font-weight="bold">%[3]s</text>
`, plotWidth, plotHeight, title, boxLeft)
	y := func(n int64) float64 { return boxBottom - float64(n)/float64(top)*(boxBottom-boxTop) }
	for n := int64(0); n <= top; n += step {
		fmt.Fprintf(&b, "<path d=\"M%d %.1fH%d\" stroke=\"#e4e4e4\"/><text x=\"%d\" y=\"%.1f\" text-anchor=\"end\">%s</text>\n",
			boxLeft, y(n), boxRight, boxLeft-8, y(n)+4, size.Format(n))
	}
	drawEventAxis(&b, len(t.Events))
	for i, c := range curves {
		c.draw(&b, columns(t), y)
		x := boxLeft + 280*i
		fmt.Fprintf(&b, "<rect x=\"%d\" y=\"42\" width=\"12\" height=\"12\" fill=\"%s\"/><text x=\"%d\" y=\"53\">%s, peak %s</text>\n",
			x, c.color, x+18, c.label, size.Format(c.peak()))
	}
	b.WriteString("</svg>\n")
	_, err = b.WriteTo(w)
	return err
}

func columns(t *trace.Trace) int { return min(len(t.Events), boxRight-boxLeft) }

func sample(t *trace.Trace, o Options) ([]*curve, error) {
	column := func(event int) int { return event * columns(t) / len(t.Events) }
	live := &curve{label: "live", color: "#0072b2", filled: true}
	sizes := make([]int64, t.Slots)
	var now int64
	for i, e := range t.Events {
		now += max(e.Size, 0) - sizes[e.Slot]
		sizes[e.Slot] = max(e.Size, 0)
		live.add(column(i), now)
	}
	ours := &curve{label: "reserved by berth", color: "#009e73"}
	r := New(t, o)
	full, err := r.playWatched(func(i int) { ours.add(column(i), r.pool.Stats().Reserved) })
	if full != nil {
		ours.label = "berth, until out of memory"
	}
	if t.Snapshot == nil {
		return []*curve{live, ours}, err
	}
	theirs := &curve{label: "reserved by PyTorch", color: "#d55e00"}
	steps := t.Snapshot.Steps
	for i := range t.Events {
		theirs.add(column(i), steps[0].Reserved)
		for len(steps) > 1 && steps[1].Event <= i+1 {
			steps = steps[1:]
			theirs.add(column(i), steps[0].Reserved)
		}
	}
	return []*curve{live, ours, theirs}, err
}

func (c *curve) add(column int, n int64) {
	if column == len(c.bytes) {
		c.bytes = append(c.bytes, n)
	}
	c.bytes[column] = max(c.bytes[column], n)
}

func (c *curve) peak() (n int64) {
	for _, b := range c.bytes {
		n = max(n, b)
	}
	return n
}

// draw writes the curve as steps.
func (c *curve) draw(b *bytes.Buffer, columns int, y func(int64) float64) {
	if len(c.bytes) == 0 {
		return
	}
	fmt.Fprintf(b, `<path d="M%d %d`, boxLeft, boxBottom)
	for i, n := range c.bytes {
		if i == 0 || n != c.bytes[i-1] {
			fmt.Fprintf(b, "V%.1f", y(n))
		}
		if i+1 == len(c.bytes) || n != c.bytes[i+1] {
			fmt.Fprintf(b, "H%.1f", boxLeft+float64((i+1)*(boxRight-boxLeft))/float64(columns))
		}
	}
	if c.filled {
		fmt.Fprintf(b, "V%dZ\" fill=\"%s\" fill-opacity=\"0.55\"/>\n", boxBottom, c.color)
		return
	}
	fmt.Fprintf(b, "\" fill=\"none\" stroke=\"%s\" stroke-width=\"2\"/>\n", c.color)
}

func drawEventAxis(b *bytes.Buffer, events int) {
	step := 1
	for i := 0; events > 10*step; i++ {
		step = step * [...]int{4, 5, 4}[i%3] / 2 // 1, 2, 5, 10
	}
	for n := 0; n <= events; n += step {
		x := boxLeft + n*(boxRight-boxLeft)/max(events, 1)
		fmt.Fprintf(b, `<path d="M%d %dv5" stroke="#888"/>`, x, boxBottom)
		fmt.Fprintf(b, `<text x="%d" y="%d" text-anchor="middle">%d</text>`+"\n", x, boxBottom+19, n)
	}
	fmt.Fprintf(b, "<text x=\"%d\" y=\"%d\" text-anchor=\"middle\">time, in allocations and frees</text>\n",
		(boxLeft+boxRight)/2, boxBottom+40)
}
