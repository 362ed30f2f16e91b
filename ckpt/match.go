package ckpt

import (
	"fmt"
	"path"
	"strings"

	"github.com/berth/berth/internal/system/atomicfile"
)

// A matcher decides which names are candidates.
type matcher struct {
	patterns  []pattern
	isDefault bool // the user gave no pattern, so folders count by their layout
}

type pattern struct {
	name    string
	suffix  string   // set if name is "*" and then plain text, which is far quicker to test
	parents []string // patterns for the folders above, outermost first
}

func newMatcher(patterns []string) (*matcher, error) {
	m := &matcher{isDefault: len(patterns) == 0}
	if m.isDefault {
		patterns = []string{"*" + ckptSuffix, "*.pt", "*.pth", "*.pth.tar", "*.pt.tar"}
	}
	for _, text := range patterns {
		parts := strings.Split(path.Clean(text), "/")
		for len(parts) > 1 && parts[0] == "**" { // any depth is searched anyway
			parts = parts[1:]
		}
		for _, part := range parts {
			if _, err := path.Match(part, ""); err != nil || part == "" || part == "." || part == ".." {
				return nil, fmt.Errorf("ckpt: bad pattern %q: want a name with wildcards, such as 'epoch=*.pt'", text)
			}
		}
		p := pattern{name: parts[len(parts)-1], parents: parts[:len(parts)-1]}
		if rest, ok := strings.CutPrefix(p.name, "*"); ok && !strings.ContainsAny(rest, `*?[\`) {
			p.suffix = rest
		}
		m.patterns = append(m.patterns, p)
	}
	return m, nil
}

// matches reports whether the entry name of the folder dir is a candidate.
func (m *matcher) matches(dir, name string) bool {
	for i := range m.patterns {
		if p := &m.patterns[i]; p.matchesName(name) && p.matchesParents(dir) {
			return !isLitter(name)
		}
	}
	return false
}

// matchesDir is matches for a folder, or for a link to one.
func (m *matcher) matchesDir(dir, name string) bool {
	if m.isDefault {
		return strings.HasSuffix(name, ckptSuffix)
	}
	return m.matches(dir, name)
}

// isLitter reports whether name is a draft of [Save], or the ._NAME that macOS
// writes beside NAME on foreign file systems and in archives.
func isLitter(name string) bool {
	return name[0] == '.' && (strings.HasPrefix(name, "._") || atomicfile.IsDraft(name))
}

// reachesInto reports whether a pattern names entries of dir in particular.
func (m *matcher) reachesInto(dir string) bool {
	for i := range m.patterns {
		if p := &m.patterns[i]; len(p.parents) > 0 && p.matchesParents(dir) {
			return true
		}
	}
	return false
}

func (p *pattern) matchesName(name string) bool {
	if p.suffix != "" {
		return strings.HasSuffix(name, p.suffix)
	}
	ok, _ := path.Match(p.name, name) // newMatcher checked the syntax
	return ok
}

func (p *pattern) matchesParents(dir string) bool {
	for i := len(p.parents) - 1; i >= 0; i-- {
		if ok, _ := path.Match(p.parents[i], path.Base(dir)); !ok {
			return false
		}
		dir = path.Dir(dir)
	}
	return true
}
