package dirscan

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAgreesWithPackageOS(t *testing.T) {
	dir := t.TempDir() + "/"
	want := map[string]Type{"folder": Folder, "link": Link, "pipe": Other}
	err := errors.Join(os.Mkdir(dir+"folder", 0o777), os.Symlink("nowhere", dir+"link"), unix.Mkfifo(dir+"pipe", 0o666))
	for i := range 600 { // several batches
		name := strconv.Itoa(i) + strings.Repeat(".", i%250)
		want[name], err = File, errors.Join(err, os.WriteFile(dir+name, make([]byte, i), 0o666))
	}
	if err != nil {
		t.Fatal(err)
	}
	d, _, err := Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	defer d.Close()
	var all []Entry
	for {
		batch, err := d.Next(nil)
		if err != nil {
			t.Fatal(err)
		} else if len(batch) == 0 {
			break
		}
		all = append(all, batch...)
	}
	got := map[string]Type{}
	for _, e := range all {
		got[e.Name()] = e.Type
		info, err1 := d.Stat(e)
		ref, err2 := os.Lstat(dir + e.Name())
		if err1 != nil || err2 != nil || info != (Info{ref.Size(), ref.ModTime().UnixNano()}) {
			t.Errorf("%s: got %v, %v; want %v, %v", e.Name(), info, err1, ref, err2)
		}
	}
	if len(all) != len(want) || !maps.Equal(got, want) {
		t.Errorf("got %d entries, which are not the %d that were made", len(all), len(want))
	}
	if _, _, err := Open(dir + "link"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v", err)
	}
}
