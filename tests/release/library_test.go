package release

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

func read(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func write(t *testing.T, path, content string) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
}

// manual returns the pages of the released manual, joined.
func manual(t *testing.T) string {
	source := testenv.ReleasedSource(t)
	pages := []string{read(t, source, "README.md")}
	for _, path := range testenv.Must(filepath.Glob(filepath.Join(source, "docs", "*.md"))) {
		pages = append(pages, read(t, path))
	}
	return strings.Join(pages, "\n")
}

func TestAPILosesNoLine(t *testing.T) {
	current := strings.Split(read(t, testenv.Root(t), "api.txt"), "\n")
	for line := range strings.SplitSeq(read(t, testenv.ReleasedSource(t), "api.txt"), "\n") {
		if !slices.Contains(current, line) {
			t.Errorf("api.txt has lost: %s", line)
		}
	}
}

// The released examples made their machine from internal packages. A user has berthtest for it.
var (
	internalImport = regexp.MustCompile(`(?m)^\t"github.com/berth/berth/internal/.*\n`)
	machineWith    = regexp.MustCompile(`(?s)func machineWith\(.*?\n}\n`)
)

// FindDevice answers "cpu" only if the host has the room, so its example is scaled to fit any host.
var findDevice = regexp.MustCompile(`(?s)func ExampleManager_FindDevice\(.*?\n}\n`)

const publicMachine = `package berth_test

import (
	"log/slog"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
)

type quiet struct{ testing.TB }

func (quiet) Helper()        {}
func (quiet) Cleanup(func()) {}
func (quiet) TempDir() string { return "/unused" }

func machineWith(gpus ...berth.Size) *berth.Manager {
	c := berth.DefaultConfig()
	c.Platform = berthtest.New(quiet{}, gpus...).Config().Platform
	c.LedgerDir, c.Logger, c.Retries = "", slog.New(slog.DiscardHandler), 0
	return must(berth.New(c))
}
`

// An outside module holds the released manual's programs, the programs under examples/ and the
// Example functions. All must build against today's library, and the Examples must print what they did.
func TestReleasedProgramsStillWork(t *testing.T) {
	source, root, module := testenv.ReleasedSource(t), testenv.Root(t), t.TempDir()
	goMod := strings.Replace(read(t, root, "go.mod"), "module github.com/berth/berth", "module user", 1)
	goMod += "require github.com/berth/berth v0.0.0\nreplace github.com/berth/berth => " + root + "\n"
	write(t, filepath.Join(module, "go.mod"), goMod)
	write(t, filepath.Join(module, "go.sum"), read(t, root, "go.sum"))
	write(t, filepath.Join(module, "machine_test.go"), publicMachine)

	for i, m := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(manual(t), -1) {
		write(t, filepath.Join(module, "manual", fmt.Sprint("program", i), "main.go"), m[1])
	}
	err := fs.WalkDir(os.DirFS(source), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		isTest := strings.HasSuffix(path, "_test.go")
		isExample := isTest && strings.Contains(entry.Name(), "example")
		isProgram := !isTest && strings.HasPrefix(path, "examples/")
		if isExample {
			text := internalImport.ReplaceAllString(read(t, source, path), "")
			text = findDevice.ReplaceAllStringFunc(text, strings.NewReplacer("GiB", "MiB").Replace)
			write(t, filepath.Join(module, path), machineWith.ReplaceAllString(text, ""))
		} else if isProgram || strings.HasPrefix(path, "models/") || strings.HasPrefix(path, "tensorfile/testdata/") {
			write(t, filepath.Join(module, path), read(t, source, path))
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}

	goIn := func(args ...string) string {
		cmd := exec.Command("go", args...)
		cmd.Dir = module
		cmd.Env = append(os.Environ(), "CUDA_VISIBLE_DEVICES=", "BERTH_LEDGER_DIR="+t.TempDir())
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v\n%s", cmd, err, out)
		}
		return string(out)
	}
	if out := goIn("test", "-vet=off", "-v", "./..."); !strings.Contains(out, "--- PASS: ExampleManager_Send") {
		t.Errorf("the examples did not run:\n%s", out)
	}
	if out := goIn("run", "./manual/program0"); !regexp.MustCompile(`^\d+ tensors, .* on cpu`).MatchString(out) {
		t.Errorf("the README's program printed %q", out)
	}
}
