package ckpt_test

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/ckpt"
	"github.com/berth/berth/internal/testenv"
)

func writing(content []byte) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := w.Write(content)
		return err
	}
}

// files returns what is in the current folder, folders aside.
func files(t *testing.T) string {
	var paths []string
	must(t, filepath.WalkDir(".", func(path string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			paths = append(paths, path)
		}
		return err
	}))
	return strings.Join(paths, " ")
}

func TestSaveAndPrune(t *testing.T) {
	for _, c := range []struct {
		name, tree string
		keep       int
		content    string
		want       string // beside r/s9.pt, the file saved
	}{
		{"the newest stay", "r/s1.pt 3; r/s2.pt 1; r/s3.pt 2", 2, "x", "r/s1.pt"},
		{"too few to remove", "r/s1.pt", 5, "x", "r/s1.pt"},
		{"ties go by number", "r/s10.pt; r/s8.pt", 2, "x", "r/s10.pt"},
		{"others are left alone", "r/best.pt; r/s1.pt; r/s2.pt/meta.pt; r/sub/s3.pt; s4.pt", 1, "x", "r/best.pt r/s2.pt/meta.pt r/sub/s3.pt s4.pt"},
		{"so are links and targets", "r/s1.pt; r/s2.pt; r/s3.pt; r/s4.pt; r/s0.pt -> s1.pt; best -> $PWD/r/s2.pt; r/sub/x -> ../s3.pt", 1, "x", "best r/s0.pt r/s1.pt r/s2.pt r/s3.pt r/sub/x"},
		{"broken files do not count", "r/s1.pt 1 EMPTY; r/s2.pt 2; r/s3.pt 3 CUTZIP", 2, "x", "r/s2.pt r/s3.pt"},
		{"the last good one outlives a bad save", "r/s1.pt 1; r/s2.pt 2", 1, "", "r/s2.pt"},
		{"a file from the future", "r/s1.pt 3000000000", 1, "x", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			build(t, c.tree)
			before := len(strings.Fields(files(t)))
			removed, err := ckpt.SaveAndPrune("r/s9.pt", "s*.pt", c.keep, writing([]byte(c.content)))
			must(t, errors.Join(err, os.Remove("r/s9.pt")))
			if got := files(t); got != c.want || len(removed) != before-len(strings.Fields(got)) {
				t.Errorf("removed %q and left %q; want %q", removed, got, c.want)
			}
		})
	}
}

func TestSavesAtOnceKeepOne(t *testing.T) {
	t.Chdir(t.TempDir())
	for round := range 50 {
		var writers, savers sync.WaitGroup
		writers.Add(4)
		for rank := range 4 {
			savers.Go(func() {
				_, err := ckpt.SaveAndPrune(fmt.Sprintf("%d-%d.ckpt", round, rank), "*.ckpt", 1, func(w io.Writer) error {
					writers.Done()
					writers.Wait()
					return writing([]byte("some weights"))(w)
				})
				if err != nil {
					t.Error(err)
				}
			})
		}
		savers.Wait()
		if path, err := ckpt.Last("."); err != nil || len(strings.Fields(files(t))) > 4 {
			t.Fatalf("round %d left %q: %s, %v", round, files(t), path, err)
		}
	}
}

func TestRefusedSaveChangesNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	build(t, "s1.pt; s2.pt")
	failure := errors.New("out of ideas")
	for _, c := range []struct {
		path, pattern string
		keep          int
		want          string
	}{
		{"s3.pt", "s*.pt", 1, "out of ideas"},
		{"s3.pt", "s*.pt", 0, "1 or more"},
		{"s3.pt", "[", 1, "bad pattern"},
		{"s3.pt", "*/s*.pt", 1, "slash"},
		{"other.pt", "s*.pt", 1, "does not match"},
		{"new/s3.pt", "s*.pt", 1, "create new/ first"},
	} {
		_, err := ckpt.SaveAndPrune(c.path, c.pattern, c.keep, func(io.Writer) error { return failure })
		if err == nil || !strings.HasPrefix(err.Error(), "ckpt: ") || !strings.Contains(err.Error(), c.want) || files(t) != "s1.pt s2.pt" {
			t.Errorf("%+v: got %v and left %q", c, err, files(t))
		}
	}
}

// payload is of no known format, so a cut copy would pass for complete.
func payload(n byte) []byte { return bytes.Repeat([]byte{'a' + n%26}, 600<<10) }

// TestSaver is the process that TestKilledSave kills. It saves for ever, in turn
// over an old file and to a new name, or stops halfway through a write.
func TestSaver(t *testing.T) {
	mode := os.Getenv("CKPT_SAVER")
	if mode == "" {
		t.Skip("runs only as a child")
	}
	go func() { // ends with the parent
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	for n := byte(1); ; n++ {
		name := fmt.Sprintf("%d.ckpt", n/2)
		_, err := ckpt.SaveAndPrune(name, "*.ckpt", 1, func(w io.Writer) error {
			_, err := w.Write(payload(n)[:400<<10])
			fmt.Println("writing")
			if mode == "stall" {
				time.Sleep(time.Hour)
			}
			return errors.Join(err, writing(payload(n)[400<<10:])(w))
		})
		must(t, err)
	}
}

func TestKilledSave(t *testing.T) {
	self, err := os.Executable()
	must(t, err)
	t.Chdir(t.TempDir())
	must(t, ckpt.Save("0.ckpt", writing(payload(0))))
	rounds := 20
	if testenv.Long() {
		rounds = 1000
	}
	random := rand.New(rand.NewPCG(1, 2))
	for round := range rounds {
		cmd := exec.CommandContext(t.Context(), self, "-test.run=^TestSaver$")
		cmd.Env = append(os.Environ(), "CKPT_SAVER="+[]string{"stall", "run"}[min(round, 1)])
		_, err1 := cmd.StdinPipe()
		out, err2 := cmd.StdoutPipe()
		must(t, errors.Join(err1, err2, cmd.Start()))
		if line, err := bufio.NewReader(out).ReadString('\n'); line != "writing\n" {
			t.Fatalf("the saver said %q, %v", line, err)
		}
		time.Sleep(time.Duration(random.IntN(20_000)) * time.Microsecond) // any moment will do
		must(t, cmd.Process.Kill())
		if err := cmd.Wait(); cmd.ProcessState.Exited() {
			t.Fatalf("the saver ended by itself: %v", err)
		}

		r, err := ckpt.List(".", ckpt.Options{})
		must(t, err)
		for _, c := range r.Checkpoints {
			got, err := os.ReadFile(c.Path)
			if err != nil || len(got) == 0 || !bytes.Equal(got, payload(got[0]-'a')) || round == 0 && got[0] != 'a' {
				t.Fatalf("round %d: %s has %d bytes, %v", round, c.Path, len(got), err)
			}
		}
	}
}
