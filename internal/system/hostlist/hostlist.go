// Package hostlist reads SLURM's compressed node lists, such as "n[01-03,07]".
//
// A list is patterns separated by commas or spaces. A pattern is text with
// bracketed sets of numbers, and names one host for each way of choosing a
// number from every set. A List keeps the ranges and works out a name when it
// is asked for, so its cost follows the text and not the number of hosts.
package hostlist

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

const (
	// MaxHosts is the most hosts that a list may name.
	MaxHosts = 1 << 20

	maxRange = 1 << 16 // SLURM's own limit on one range
	maxText  = 1 << 20

	separators = ", \t\r\n"
)

var errTooMany = fmt.Errorf("names more than %d hosts", MaxHosts)

// A List is a sequence of host names, in the order and with the repeats of
// "scontrol show hostnames".
type List struct {
	patterns []pattern
	n        int
}

type pattern struct {
	sets   []set
	suffix string
	n      int
}

// A set is the text before a pair of brackets and the ranges inside them.
type set struct {
	prefix string
	spans  []span
	n      int
}

// A span is n numbers from first on, padded with zeros to width.
type span struct {
	first    uint64
	n, width int
}

// Parse reads a node list.
func Parse(text string) (List, error) {
	if len(text) > maxText {
		return List{}, fmt.Errorf("is longer than %d bytes", maxText)
	}
	var l List
	for {
		text = strings.TrimLeft(text, separators)
		if text == "" {
			return l, nil
		}
		p, rest, err := parsePattern(text)
		if err != nil {
			return List{}, err
		}
		l.n += p.n
		if l.n > MaxHosts {
			return List{}, errTooMany
		}
		l.patterns = append(l.patterns, p)
		text = rest
	}
}

// parsePattern reads the pattern that text starts with, and returns the text after it.
func parsePattern(text string) (p pattern, rest string, err error) {
	p.n = 1
	for {
		end := strings.IndexAny(text, "[]"+separators)
		if end < 0 {
			end = len(text)
		}
		literal, rest := text[:end], text[end:]
		atBracket := strings.HasPrefix(rest, "[") || strings.HasPrefix(rest, "]")
		if !atBracket {
			p.suffix = literal
			return p, rest, nil
		}
		ranges, after, closed := strings.Cut(rest[1:], "]")
		if rest[0] == ']' || !closed {
			return p, "", errors.New("has unbalanced brackets")
		}
		s, err := parseSet(literal, ranges)
		if err != nil {
			return p, "", err
		}
		if s.n > MaxHosts/p.n {
			return p, "", errTooMany
		}
		p.sets = append(p.sets, s)
		p.n *= s.n
		text = after
	}
}

func parseSet(prefix, ranges string) (set, error) {
	s := set{prefix: prefix}
	for r := range strings.SplitSeq(ranges, ",") {
		from, to, isRange := strings.Cut(r, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.ParseUint(from, 10, 63)
		last, err2 := strconv.ParseUint(to, 10, 63)
		if err1 != nil || err2 != nil || last < first {
			return set{}, fmt.Errorf("has the bad range %.40q", r)
		}
		if last-first >= maxRange {
			return set{}, fmt.Errorf("has a range of more than %d hosts", maxRange)
		}
		n := int(last-first) + 1
		s.n += n
		if s.n > MaxHosts {
			return set{}, errTooMany
		}
		s.spans = append(s.spans, span{first, n, len(from)})
	}
	return s, nil
}

// Len returns the number of hosts.
func (l List) Len() int { return l.n }

// At returns host i, or "" if there is none.
func (l List) At(i int) string {
	if i < 0 {
		return ""
	}
	for _, p := range l.patterns {
		if i < p.n {
			return p.at(i)
		}
		i -= p.n
	}
	return ""
}

// at follows SLURM's order: the last set varies fastest, then the first, the
// second and so on.
func (p pattern) at(i int) string {
	if len(p.sets) == 0 {
		return p.suffix
	}
	var name strings.Builder
	last := p.sets[len(p.sets)-1]
	outer := i / last.n
	for _, s := range p.sets[:len(p.sets)-1] {
		s.write(&name, outer%s.n)
		outer /= s.n
	}
	last.write(&name, i%last.n)
	return name.String() + p.suffix
}

func (s set) write(name *strings.Builder, i int) {
	for _, r := range s.spans {
		if i < r.n {
			digits := strconv.FormatUint(r.first+uint64(i), 10)
			name.WriteString(s.prefix + strings.Repeat("0", max(0, r.width-len(digits))) + digits)
			return
		}
		i -= r.n
	}
}
