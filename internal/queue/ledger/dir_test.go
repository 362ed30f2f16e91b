package ledger

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/testenv"
)

// plant puts a locked file into the ledger.
func plant(t *testing.T, l *Ledger, name string, data []byte) {
	t.Helper()
	path := filepath.Join(l.path, name)
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, data, 0o644))
	check(t, os.Chtimes(path, time.Time{}, time.Unix(1, 0))) // nobody is halfway through writing it
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	check(t, err)
	t.Cleanup(func() { closeFD(fd) })
	check(t, lock(fd))
}

func sealed(body string) []byte {
	return fmt.Appendf(nil, `{"crc32":"%08x","record":%s}`, crc32.ChecksumIEEE([]byte(body)), body)
}

func fields(t *testing.T, data []byte) map[string]any {
	var file struct{ Record map[string]any }
	check(t, json.Unmarshal(data, &file))
	return file.Record
}

// testdata/v1 is a ledger as the first release wrote it. It must never change.
func TestFirstReleaseOpens(t *testing.T) {
	l := newLedger(t)
	for _, path := range files(t, New("testdata/v1", nil)) {
		data, err := os.ReadFile(path)
		check(t, err)
		plant(t, l, path[strings.Index(path, "testdata/v1")+len("testdata/v1"):], data)
		// Writing it again loses nothing, so no field has been dropped or renamed.
		r, err := decode(data)
		check(t, err)
		if again, err := r.encode(0); err != nil || !reflect.DeepEqual(fields(t, again), fields(t, data)) {
			t.Errorf("%s is now written as %s (%v)", path, again, err)
		}
	}
	l.now = func() time.Time { return time.Unix(1_800_000_001, 0) }
	devices := gpus(24*GiB, 24*GiB)
	s := survey(t, l, devices)
	var got []string
	for _, j := range s.Jobs {
		got = append(got, fmt.Sprintf("%s %s %s %dx%d", j.State, j.ID, j.Name, j.Count, j.Claim/GiB))
	}
	want := []string{"running k3m9x2ab train 1x8", "running r5t8yzef tune 1x24", "running n4c6vqgh serve 1x4", "outside  embed 0x0", "waiting w7pq4hcd sweep 2x20"}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("jobs are %q; want %q", got, want)
	}
	wantAvailable(t, l, devices, 16*GiB)
	if _, err := l.TryAcquire(Request{Devices: devices, Bytes: GiB}); !errors.Is(err, ErrBusy) {
		t.Errorf("passing the stored waiter gave %v", err)
	}
}

func TestLaterVersionsAreHonoured(t *testing.T) {
	l := newLedger(t)
	plant(t, l, "h.0000000000000001.next.more.fields", sealed(
		`{"version":9,"id":"next","state":"paused","source":"psychic","priority":[1],"claims":[{"uuid":"GPU-0","bytes":8589934592,"used":0,"colour":"red"}]}`))
	wantAvailable(t, l, gpus(24*GiB), 16*GiB)
}

func TestJunkHarmsNoOne(t *testing.T) {
	var mu sync.Mutex
	var warnings []string
	l := New(t.TempDir(), func(m string) { mu.Lock(); defer mu.Unlock(); warnings = append(warnings, m) })
	outside := t.TempDir()
	precious := filepath.Join(outside, "precious")
	claims := func(id, bytes string) []byte {
		return sealed(`{"id":"` + id + `","claims":[{"uuid":"GPU-0","bytes":` + bytes + `}]}`)
	}
	plant(t, New(outside, nil), "precious", claims("link", "21474836480"))
	for _, form := range []string{"h.0000000000000001.%s", "q.0000000000000001.f/w.0000000000000001.%s.ffffffffffffffff.1"} {
		name := func(id string) string { return fmt.Sprintf(form, id) }
		plant(t, l, name("empty"), nil)
		plant(t, l, name("text"), []byte("hello\n"))
		plant(t, l, name("huge"), bytes.Repeat([]byte("["), 1<<20))
		plant(t, l, name("negative"), claims("negative", "-99999999999"))
		plant(t, l, name("vast"), claims("vast", "9223372036854775807"))
		plant(t, l, name("copy"), claims("other", "21474836480"))
		plant(t, l, name("flipped"), bytes.Replace(claims("flipped", "21474836480"), []byte("214"), []byte("215"), 1))
		plant(t, l, name("bare"), sealed(`{"id":"bare","parent":"bare"}`))
		check(t, os.Symlink(precious, filepath.Join(l.path, name("link"))))
		check(t, os.Mkdir(filepath.Join(l.path, name("dir")), 0o755))
		check(t, unix.Mkfifo(filepath.Join(l.path, name("fifo")), 0o666))
	}
	plant(t, l, "notes.txt", []byte("x"))
	plant(t, l, "q.0000000000000002.file", nil)
	check(t, os.Symlink(precious, filepath.Join(l.path, "q.0000000000000001.f/b.0000000000000001.bare")))
	check(t, os.Symlink(outside, filepath.Join(l.path, key{time.Now().Add(time.Hour).UnixNano(), "link"}.name(kindFolder))))
	check(t, os.Mkdir(filepath.Join(l.path, "q.7fffffffffffffff.never"), 0o755))

	r := Request{Devices: gpus(24 * GiB), Bytes: 24 * GiB}
	first := take(t, l, r)
	second, third := enqueue(t.Context(), t, l, r), enqueue(t.Context(), t, l, r)
	first.Release()
	for range 2 {
		var o outcome
		select {
		case o = <-second:
		case o = <-third:
		}
		check(t, o.err)
		o.lease.Release()
	}
	if data, _ := os.ReadFile(precious); !bytes.Equal(data, claims("link", "21474836480")) || len(files(t, New(outside, nil))) != 1 {
		t.Error("a link was followed")
	}
	if n := strings.Count(strings.Join(warnings, "\n"), `"h.0000000000000001.flipped"`); n != 1 {
		t.Errorf("%d warnings of the damaged record in %q; want 1", n, warnings)
	}
}

func TestDirectory(t *testing.T) {
	r := Request{Devices: gpus(GiB), Bytes: GiB}
	t.Run("looking makes none", func(t *testing.T) {
		l := newLedger(t)
		survey(t, l, r.Devices)
		_, err := l.Check()
		check(t, err)
		if _, err := os.Lstat(l.path); err == nil {
			t.Error("the directory was made")
		}
	})
	t.Run("modes ignore the umask", func(t *testing.T) {
		defer syscall.Umask(syscall.Umask(0o077))
		l := newLedger(t)
		take(t, l, r)
		enqueue(t.Context(), t, l, r)
		want := map[byte]string{'l': "dtrwxrwxrwx", 'q': "dtrwxrwxrwx", 'h': "-rw-r--r--", 'w': "-rw-r--r--", 'b': "prw--w--w-"}
		check(t, filepath.Walk(l.path, func(path string, info os.FileInfo, err error) error {
			if err == nil && info.Mode().String() != want[info.Name()[0]] {
				t.Errorf("%s has mode %s", path, info.Mode())
			}
			return err
		}))
		_, err := l.Check()
		check(t, err)
	})
	t.Run("paths that differ from place to place", func(t *testing.T) {
		t.Chdir(t.TempDir())
		if _, err := New("~/ledger", nil).TryAcquire(r); err == nil || !strings.Contains(err.Error(), "in full") {
			t.Errorf("an unexpanded ~ gave %v", err)
		}
		var warning string
		if take(t, New("ledger", func(m string) { warning += m }), r); strings.Count(warning, "is relative") != 1 {
			t.Errorf("a relative path gave the warnings %q", warning)
		}
	})
	for name, prepare := range map[string]func(path string) error{
		"symbolic link":   func(path string) error { return os.Symlink(filepath.Dir(path), path) },
		"not sticky":      func(path string) error { return errors.Join(os.Mkdir(path, 0o777), os.Chmod(path, 0o777)) },
		"not a directory": func(path string) error { return os.WriteFile(path, nil, 0o644) },
	} {
		t.Run(name, func(t *testing.T) {
			l := newLedger(t)
			check(t, prepare(l.path))
			l = New(l.path+"/", nil)
			_, err1 := l.TryAcquire(r)
			_, err2 := l.Check()
			for _, err := range []error{err1, err2} {
				if err == nil || !strings.Contains(err.Error(), name) || !strings.Contains(err.Error(), EnvDir) {
					t.Errorf("got %v; want the cause and the remedy", err)
				}
			}
		})
	}
}

func TestReaderWithoutDescriptorsGrantsNothing(t *testing.T) {
	if !testenv.InChild(t) {
		return
	}
	l, r := newLedger(t), Request{Devices: gpus(24 * GiB), Bytes: 20 * GiB}
	take(t, l, r)
	var old unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &old))
	defer func() { check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &old)) }()
	for limit := range uint64(32) {
		check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit, Max: old.Max}))
		if _, err := l.TryAcquire(r); !errors.Is(err, ErrBusy) && !errors.Is(err, unix.EMFILE) {
			t.Errorf("with %d descriptors, got %v", limit, err)
		}
	}
}

func TestRewritesAreNeverSeenTorn(t *testing.T) {
	l, r := newLedger(t), Request{Devices: gpus(24 * GiB), Bytes: 20 * GiB}
	lease := take(t, l, r)
	var writer sync.WaitGroup
	stop := make(chan struct{})
	defer writer.Wait()
	defer close(stop)
	writer.Go(func() {
		for i := 0; ; i++ {
			select {
			case <-stop:
				return
			default:
				_ = lease.update(func(r *record) { r.Label = strings.Repeat("x", i%2*3000) })
			}
		}
	})
	for range 300 {
		wantAvailable(t, l, r.Devices, 4*GiB)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add("h.0000000000000001.a", `{"id":"a","parent":"a","claims":[{"uuid":"GPU-0","bytes":5,"used":9,"whole":true}]}`)
	f.Add("w.0000000000000001.a.ff.1", `{"id":"a","want":{"among":["GPU-0","GPU-0","x"],"count":2,"bytes":1},"earmarks":["y","y","y"]}`)
	f.Fuzz(func(t *testing.T, name, body string) {
		if e, ok := parseEntry(name); ok && (e.ticket < 0 || e.instant < 0 || strings.Contains(e.id, "/")) {
			t.Fatalf("%q parsed as %+v", name, e)
		}
		_, _ = decode([]byte(body))
		r, err := decode(sealed(body))
		if err != nil {
			return
		}
		r.Owner, r.Child = proc.ID{}, proc.ID{}
		r.Others = nil
		l := New("/nonexistent/ledger", nil)
		s, err := l.scan(gpus(24*GiB, 24*GiB), scanOptions{})
		check(t, err)
		s.holders = []*peer{{record: r}}
		for i, old := range s.tallies {
			s.tallies[i] = &tally{Device: old.Device, total: old.total, free: old.free, mostFree: old.free}
		}
		s.count(true)
		if n := s.tallies[0].available(0); n < 0 || n > 24*GiB {
			t.Fatalf("available is %d", n)
		}
		s.line().waiters = []*waiter{{entry: entry{mask: ^mask(0)}, opened: true, peer: &peer{record: r}}}
		s.describeWaiters()
		if data, err := r.encode(0); err == nil {
			if again, err := decode(data); err != nil || again.ID != r.ID || len(again.Claims) != len(r.Claims) {
				t.Fatalf("%s came back as %+v, %v", data, again, err)
			}
		}
	})
}

func TestOrdinal(t *testing.T) {
	for n, want := range map[int]string{1: "1st", 2: "2nd", 3: "3rd", 4: "4th", 11: "11th", 13: "13th", 21: "21st", 112: "112th"} {
		if got := Ordinal(n); got != want {
			t.Errorf("Ordinal(%d) = %s", n, got)
		}
	}
}
