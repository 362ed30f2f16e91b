// Command chart draws the README's table of figures as SVG:
//
//	go run ./tools/chart < README.md > docs/figures.svg
//
// A row is a measure, berth's figure, the peer's figure and the peer. Both figures
// start with a number in one unit, of which less is better.
package main

import (
	"fmt"
	"html"
	"io"
	"log"
	"os"
	"regexp"
	"strconv"
	"strings"
)

// In pixels.
const (
	width, margin        = 720, 16
	barWidth, barHeight  = 440, 14
	rowHeight, topHeight = 66, 40
)

var row = regexp.MustCompile(`(?m)^\| ([^|]+) \| (([\d.]+)[^|]*) \| (([\d.]+)[^|]*) \| ([^|]+) \|$`)

func main() {
	log.SetFlags(0)
	page, err := io.ReadAll(os.Stdin)
	if err != nil {
		log.Fatal(err)
	}
	svg, err := draw(string(page))
	if err != nil {
		log.Fatal("chart: ", err)
	}
	fmt.Print(svg)
}

func draw(page string) (string, error) {
	rows := row.FindAllStringSubmatch(page, -1)
	if len(rows) == 0 {
		return "", fmt.Errorf("no line of the input matches %s; give it the README", row)
	}
	var b strings.Builder
	height := topHeight + len(rows)*rowHeight
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d"`, width, height)
	b.WriteString(` font-family="sans-serif" font-size="13" fill="#24292f">` + "\n")
	fmt.Fprintf(&b, `<rect width="%d" height="%d" rx="6" fill="#f6f8fa"/>`+"\n", width, height)
	fmt.Fprintf(&b, `<text x="%d" y="24" fill="#57606a">Shorter is better. Each pair has its own scale.</text>`+"\n", margin)
	for i, r := range rows {
		var values [2]float64
		for side, number := range []string{r[3], r[5]} {
			var err error
			if values[side], err = strconv.ParseFloat(number, 64); err != nil {
				return "", fmt.Errorf("in the row %q: %w", r[1], err)
			}
		}
		y := topHeight + i*rowHeight + barHeight
		fmt.Fprintf(&b, `<text x="%d" y="%d" font-weight="bold">%s</text>`+"\n", margin, y, html.EscapeString(r[1]))
		for side, label := range []string{r[2] + ", berth", r[4] + ", " + r[6]} {
			top := y + 6 + side*(barHeight+3)
			length := int(barWidth * values[side] / max(values[0], values[1]))
			fmt.Fprintf(&b, `<rect x="%d" y="%d" width="%d" height="%d" fill="%s"/><text x="%d" y="%d">%s</text>`+"\n",
				margin, top, length, barHeight, []string{"#0969da", "#afb8c1"}[side],
				margin+length+6, top+barHeight-2, html.EscapeString(strings.ReplaceAll(label, "`", "")))
		}
	}
	return b.String() + "</svg>\n", nil
}
