package library

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestEveryRowForPythonUsersHasItsExample(t *testing.T) {
	r := &rig{t: t}
	page, err := os.ReadFile("../../docs/porting.md")
	r.ok(err)
	_, rows, found := strings.Cut(string(page), "| --- |\n")
	if !found {
		t.Fatal("the page has no table")
	}
	rows, _, _ = strings.Cut(rows, "\n\n")
	named := regexp.MustCompile("`(?:(\\w+)\\.)?(Example\\w*)` \\|\\s*$")
	for row := range strings.Lines(rows) {
		match := named.FindStringSubmatch(row)
		if match == nil {
			t.Errorf("this row names no example: %s", row)
			continue
		}
		files, err := filepath.Glob(filepath.Join("../..", match[1], "example*_test.go"))
		r.ok(err)
		if !slices.ContainsFunc(files, func(file string) bool {
			source, err := os.ReadFile(file)
			return err == nil && strings.Contains(string(source), "\nfunc "+match[2]+"() {")
		}) {
			t.Errorf("there is no %s", strings.TrimRight(match[0], " |\n"))
		}
	}
}
