// Command ansisvg draws a terminal screen, as "tmux capture-pane -e" prints it, as
// SVG. Its argument is the caption. Every word has its own position, and bars
// are shapes, so the picture does not depend on the reader's fonts.
package main

import (
	"fmt"
	"html"
	"io"
	"log"
	"os"
	"regexp"
	"strings"
)

// In pixels.
const (
	cellWidth, cellHeight = 8, 19
	margin, captionHeight = 16, 30
)

const plain = "#d4d7dd"

var (
	colors = map[string]string{"31": "#f2777a", "32": "#7fc97f", "33": "#e8c26a", "35": "#c792ea", "36": "#66c2d0"}
	shades = map[rune]float64{'▒': 0.45, '▓': 0.8}
	// token matches a change of style, a run of one shape, or text.
	token = regexp.MustCompile(`\x1b\[([0-9;]*)m|(█+|▒+|▓+|[▁-▇])|[^\x1b▁-█▒▓]+`)
)

type style struct {
	color       string
	bold, faint bool
}

func (s *style) set(codes string) {
	for code := range strings.SplitSeq(codes, ";") {
		switch code {
		case "", "0":
			*s = style{color: plain}
		case "1":
			s.bold = true
		case "2":
			s.faint = true
		case "22":
			s.bold, s.faint = false, false
		case "39":
			s.color = plain
		default:
			if color, ok := colors[code]; ok {
				s.color = color
			}
		}
	}
}

func (s *style) text(w *strings.Builder, text string, x, y int) {
	extra := ""
	if s.bold {
		extra += ` font-weight="bold"`
	}
	if s.faint {
		extra += ` opacity="0.6"`
	}
	for word := range strings.SplitSeq(text, " ") {
		width := len([]rune(word)) * cellWidth
		if word != "" {
			fmt.Fprintf(w, "<text x=\"%d\" y=\"%d\" textLength=\"%d\" fill=%q%s>%s</text>\n",
				x, y+14, width, s.color, extra, html.EscapeString(word))
		}
		x += width + cellWidth
	}
}

func (s *style) shape(w *strings.Builder, run []rune, x, y int) {
	const full = cellHeight - 3
	height, opacity := full, shades[run[0]]
	if opacity == 0 {
		height, opacity = full*int(run[0]-'▁'+1)/8, 1
	}
	fmt.Fprintf(w, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" fill=%q opacity=\"%g\" shape-rendering=\"crispEdges\"/>\n",
		x, y+1+full-height, len(run)*cellWidth, height, s.color, opacity)
}

func main() {
	screen, err := io.ReadAll(os.Stdin)
	if err != nil || len(os.Args) != 2 {
		log.Fatal("usage: tmux capture-pane -p -e | ansisvg CAPTION")
	}
	var body strings.Builder
	s, width, y := style{color: plain}, 0, captionHeight+margin/2
	for line := range strings.Lines(string(screen)) {
		x := margin
		for _, m := range token.FindAllStringSubmatch(strings.TrimSuffix(line, "\n"), -1) {
			switch {
			case m[0][0] == '\x1b':
				s.set(m[1])
				continue
			case m[2] != "":
				s.shape(&body, []rune(m[0]), x, y)
			default:
				s.text(&body, m[0], x, y)
			}
			x += len([]rune(m[0])) * cellWidth
		}
		width = max(width, x+margin)
		y += cellHeight
	}
	fmt.Printf(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %[1]d %[2]d" width="%[1]d" height="%[2]d"
 font-family="ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace" font-size="13.3">
<title>%[3]s</title>
<rect width="%[1]d" height="%[2]d" rx="8" fill="#1b1e24"/>
<text x="%[4]d" y="20" text-anchor="middle" fill="#8a909b">%[3]s</text>
%[5]s</svg>
`, width, y+margin/2, html.EscapeString(os.Args[1]), width/2, &body)
}
