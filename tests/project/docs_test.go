package project

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

// pages returns the text of each page of the manual, by path.
func pages(t *testing.T) map[string]string {
	texts := map[string]string{}
	for _, pattern := range []string{"*.md", "docs/*.md", "docs/*/*.md"} {
		paths, err := filepath.Glob(filepath.Join(testenv.Root(t), pattern))
		if len(paths) == 0 {
			t.Fatalf("nothing matches %s: %v", pattern, err)
		}
		for _, path := range paths {
			data, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			texts[path] = string(data)
		}
	}
	return texts
}

func TestLinksLeadSomewhere(t *testing.T) {
	code := regexp.MustCompile("(?s)```.*?```|`[^`\n]*`")
	link := regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`)
	heading := regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuation := regexp.MustCompile(`[^\w -]`)
	texts := pages(t)
	for path, text := range texts {
		for _, m := range link.FindAllStringSubmatch(code.ReplaceAllString(text, ""), -1) {
			target := path
			if m[1] != "" {
				target = filepath.Join(filepath.Dir(path), m[1])
			}
			_, err := os.Stat(target)
			found := m[2] == ""
			for _, h := range heading.FindAllStringSubmatch(texts[target], -1) {
				found = found || m[2] == strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(h[1]), ""), " ", "-")
			}
			if err != nil || !found {
				t.Errorf("%s: the link %s leads nowhere", path, m[0][1:])
			}
		}
	}
}

// Every block marked as Go is a whole program.
func TestGoCodeCompiles(t *testing.T) {
	block := regexp.MustCompile("(?s)```go\n(.*?)```")
	dir := t.TempDir()
	overlay := map[string]string{}
	var packages []string
	for path, text := range pages(t) {
		for i, m := range block.FindAllStringSubmatch(text, -1) {
			name := fmt.Sprintf("%s_%d", strings.TrimSuffix(filepath.Base(path), ".md"), i+1)
			source := filepath.Join(dir, name+".go")
			if err := os.WriteFile(source, []byte(m[1]), 0o644); err != nil {
				t.Fatal(err)
			}
			overlay[filepath.Join(testenv.Root(t), "docs", name, "main.go")] = source
			packages = append(packages, "./docs/"+name)
		}
	}
	if len(packages) == 0 {
		t.Fatal("the manual has no Go code")
	}
	data, err := json.Marshal(map[string]map[string]string{"Replace": overlay})
	if err == nil {
		err = os.WriteFile(filepath.Join(dir, "overlay.json"), data, 0o644)
	}
	if err != nil {
		t.Fatal(err)
	}
	// Asking for export data compiles without linking.
	goCommand(t, nil, append([]string{"list", "-export", "-overlay", filepath.Join(dir, "overlay.json")}, packages...)...)
}
