package diskfile

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/testenv"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// coldFile returns a file that is not in the page cache, and its content.
func coldFile(t *testing.T) (*File, []byte) {
	data := make([]byte, minDirect+1234)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	path := t.TempDir() + "/a"
	check(t, os.WriteFile(path, data, 0o600))
	f := testenv.Must(Open(path))
	t.Cleanup(func() { _ = f.Close() })
	check(t, f.Sync())
	check(t, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
	if !f.IsCold(0, 1<<20) {
		t.Skip("the temporary folder has no direct I/O, or keeps its files in memory")
	}
	return f, data
}

func TestReadDirect(t *testing.T) {
	f, data := coldFile(t)
	buf := testenv.Must(NewBuffer(2 << 20))
	defer buf.Free()
	const tail = minDirect - Alignment
	for _, c := range []struct{ offset, n int64 }{{0, 2 << 20}, {Alignment, 5}, {tail, Alignment + 1234}} {
		check(t, f.ReadDirect(buf.Bytes, c.offset, c.n))
		if !bytes.Equal(buf.Bytes[:c.n], data[c.offset:][:c.n]) || !f.IsCold(c.offset, c.n) {
			t.Errorf("%+v: the bytes are wrong, or went through the cache", c)
		}
	}
	if err := f.ReadDirect(buf.Bytes, tail, Alignment+1235); !errors.Is(err, io.EOF) {
		t.Errorf("reading past the end gives %v", err)
	}
	// The system refuses a read that is not aligned.
	check(t, f.ReadDirect(buf.Bytes[1:], 3, 100))
	if !bytes.Equal(buf.Bytes[1:101], data[3:103]) {
		t.Error("the ordinary read after a refusal gave the wrong bytes")
	}
}

func TestBothWaysSeeTheCache(t *testing.T) {
	f, _ := coldFile(t)
	probing := &directReader{fd: testenv.Must(reopen(f, unix.O_DIRECT)), probeFD: -1}
	defer probing.close()
	ways := []*directReader{f.direct}
	if probing.useProbe(f) {
		ways = append(ways, probing)
	}
	check(t, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_RANDOM))
	testenv.Must(f.ReadAt(make([]byte, 4<<20), 0))
	for i, d := range ways {
		if d.isCold(0, 4<<20) || !d.isCold(0, 16<<20) || !d.isCold(12<<20, 2<<20) {
			t.Errorf("way %d does not see that only the first 4 MiB are cached", i)
		}
	}
}

func TestCheckUnchanged(t *testing.T) {
	for what, c := range map[string]struct {
		change func(path string) error
		want   error
	}{
		"renamed":     {func(path string) error { return os.Rename(path, path+"2") }, nil},
		"deleted":     {os.Remove, nil},
		"made secret": {func(path string) error { return os.Chmod(path, 0o400) }, nil},
		"overwritten": {func(path string) error { return os.WriteFile(path, []byte("new"), 0o600) }, ErrChanged},
		"cut":         {func(path string) error { return os.Truncate(path, 1) }, ErrShrunk},
	} {
		path := t.TempDir() + "/a"
		check(t, os.WriteFile(path, []byte("old"), 0o600))
		check(t, os.Chtimes(path, time.Time{}, time.Now().Add(-time.Minute)))
		f := testenv.Must(Open(path))
		again := testenv.Must(f.Duplicate())
		check(t, errors.Join(f.Close(), c.change(path)))
		if err := again.CheckUnchanged(); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", what, err, c.want)
		}
		check(t, again.Close())
	}
}

func TestReadAtJoinsWhatIsCachedAndWhatIsNot(t *testing.T) {
	f, data := coldFile(t)
	check(t, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_RANDOM))
	buf := make([]byte, 1<<20)
	for _, n := range []int{100 << 10, len(buf), len(buf)} { // not cached, partly cached, cached
		clear(buf)
		if got, err := f.ReadAt(buf[:n], 7); err != nil || got != n || !bytes.Equal(buf[:n], data[7:][:n]) {
			t.Errorf("reading %d bytes gave %d and %v, or the wrong ones", n, got, err)
		}
	}
	const left = 100 << 10
	if got, err := f.ReadAt(buf, int64(len(data)-left)); got != left || !errors.Is(err, io.EOF) {
		t.Errorf("reading past the end gave %d and %v", got, err)
	}
}
