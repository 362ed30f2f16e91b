package project

import (
	"slices"
	"strings"
	"testing"
)

// tiers is the order of docs/architecture.md, top first. A package imports only from lower
// tiers, or from within its own folder. A name covers the packages below it, unless one of
// those is listed itself.
var tiers = [][]string{
	{"cmd", "tools", "examples", "tests"},
	{"internal/cli"},
	{"internal/queue/run", "internal/memory/load", "internal/memory/replay", "internal/doctor"},
	{"shard", "internal/queue"},
	{"tensorfile", "onnx", "dlpack", "berthtest", "berthprom", "berthprof"},
	{"modelcache"},
	{".", "allot", "ckpt", "internal/memory/trace"},
	{"internal/queue/ledger", "internal/format", "internal/ort"},
	{"internal/queue/settings"},
	{"internal/memory", "internal/queue/policy"},
	{"internal/driver"},
	{"internal/system", "internal/testenv"},
	{"internal/text"},
}

// tierOf returns the listed name that covers a package, and its tier.
func tierOf(t *testing.T, pkg string) (name string, tier int) {
	for i, names := range tiers {
		for _, n := range names {
			if strings.HasPrefix(pkg+"/", n+"/") && len(n) > len(name) {
				name, tier = n, i
			}
		}
	}
	if name == "" {
		t.Fatalf("%s has no tier; add it to this test and to docs/architecture.md", pkg)
	}
	return name, tier
}

func TestImportsPointDown(t *testing.T) {
	for _, line := range goCommand(t, nil, "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...") {
		paths := strings.Fields(line)
		pkg, _ := local(paths[0])
		family, tier := tierOf(t, pkg)
		for _, path := range paths[1:] {
			if imported, ours := local(path); ours {
				if otherFamily, otherTier := tierOf(t, imported); otherFamily != family && otherTier <= tier {
					t.Errorf("%s imports %s, which is not below it", pkg, imported)
				}
			} else if tier > 1 && (strings.HasPrefix(path, "github.com/spf13/") || strings.HasPrefix(path, "charm.land/")) {
				t.Errorf("%s imports %s, which is for the command alone", pkg, path)
			}
		}
	}
}

func TestWhatIsLinked(t *testing.T) {
	const (
		purego = "github.com/ebitengine/purego"
		sys    = "golang.org/x/sys"
		text   = "golang.org/x/text"
		toml   = "github.com/pelletier/go-toml/v2" // with x/text, for the administrator's file
	)
	modules := func(goos string, args ...string) []string {
		all := goCommand(t, []string{"GOOS=" + goos}, append([]string{"list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}"}, args...)...)
		slices.Sort(all)
		return slices.DeleteFunc(slices.Compact(all), func(m string) bool { return m == module })
	}
	for _, goos := range []string{"linux", "darwin"} {
		for packages, allowed := range map[string][]string{
			". ./berthtest":        {purego, sys, text, toml},
			"./tensorfile ./shard": {purego, sys, text, toml},
			"./allot":              {sys},
			"./ckpt":               {sys, text},
		} {
			for _, linked := range modules(goos, strings.Fields(packages)...) {
				if !slices.Contains(allowed, linked) {
					t.Errorf("on %s, %s link %s", goos, packages, linked)
				}
			}
		}
	}
	if slices.Contains(modules("linux", "-tags=berth_static", "./cmd/berth"), purego) {
		t.Error("the static command links purego")
	}
}
