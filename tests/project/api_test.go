package project

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/internal/cli"
	"github.com/berth/berth/internal/testenv"
)

var update = flag.Bool("update", false, "add new symbols and flags to api.txt")

// api.txt lists every exported symbol, subcommand and flag. A line is never removed or
// changed, since programs rely on it.
func TestAPIOnlyGrows(t *testing.T) {
	path := filepath.Join(testenv.Root(t), "api.txt")
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	recorded := strings.FieldsFunc(string(data), func(r rune) bool { return r == '\n' })
	current := append(libraryAPI(t), commandAPI(cli.Tree())...)
	slices.Sort(current)
	for _, line := range recorded {
		if _, found := slices.BinarySearch(current, line); !found {
			t.Errorf("removed or changed, which breaks users: %s", line)
		}
	}
	if *update && !t.Failed() {
		if err := os.WriteFile(path, []byte(strings.Join(current, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
		return
	}
	for _, line := range current {
		if !slices.Contains(recorded, line) {
			t.Errorf("not recorded (run go test ./tests/project -update): %s", line)
		}
	}
}

func commandAPI(cmd *cobra.Command) []string {
	lines := []string{"command " + cmd.CommandPath()}
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		if !f.Hidden {
			lines = append(lines, fmt.Sprintf("command %s --%s", cmd.CommandPath(), f.Name))
		}
		if f.Shorthand != "" {
			lines = append(lines, fmt.Sprintf("command %s -%s", cmd.CommandPath(), f.Shorthand))
		}
	})
	for _, sub := range cmd.Commands() {
		if !sub.Hidden {
			lines = append(lines, commandAPI(sub)...)
		}
	}
	return lines
}

func libraryAPI(t *testing.T) (lines []string) {
	var public []string
	for _, path := range goCommand(t, nil, "list", "-f", `{{if ne .Name "main"}}{{.ImportPath}}{{end}}`, "./...") {
		if !strings.Contains(path, "/internal/") && !strings.Contains(path, "/tools/") {
			public = append(public, path)
		}
	}
	exports := map[string]string{}
	for _, line := range goCommand(t, nil, append([]string{"list", "-deps", "-export", "-f", "{{.ImportPath}} {{.Export}}"}, public...)...) {
		path, file, _ := strings.Cut(line, " ")
		exports[path] = file
	}
	load := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	for _, path := range public {
		pkg, err := load.Import(path)
		if err != nil {
			t.Fatal(err)
		}
		for _, name := range pkg.Scope().Names() {
			if obj := pkg.Scope().Lookup(name); obj.Exported() {
				for _, line := range describe(obj) {
					lines = append(lines, pkg.Name()+": "+line)
				}
			}
		}
	}
	return lines
}

// describe gives a line for an object, and one for each exported field and method.
func describe(obj types.Object) []string {
	qualify := func(p *types.Package) string {
		if p == obj.Pkg() {
			return ""
		}
		return p.Name()
	}
	if c, ok := obj.(*types.Const); ok {
		return []string{types.ObjectString(obj, qualify) + " = " + c.Val().String()}
	}
	named, ok := obj.Type().(*types.Named)
	if _, isType := obj.(*types.TypeName); !ok || !isType {
		return []string{types.ObjectString(obj, qualify)}
	}
	lines := []string{types.ObjectString(obj, qualify)}
	if s, ok := named.Underlying().(*types.Struct); ok {
		lines[0] = "type " + obj.Name() + " struct"
		for field := range s.Fields() {
			if field.Exported() {
				lines = append(lines, fmt.Sprintf("field %s.%s %s", obj.Name(), field.Name(), types.TypeString(field.Type(), qualify)))
			}
		}
	}
	for method := range named.Methods() {
		if method.Exported() {
			lines = append(lines, types.ObjectString(method, qualify))
		}
	}
	return lines
}
