package modelcache

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/testenv"
)

// Three models fit.
const limit, modelSize = 28 * berth.MiB, 8 * berth.MiB

type model struct {
	path    string
	weights *berth.Tensor
	closed  atomic.Bool
}

func (m *model) Close() error {
	if m.closed.Swap(true) {
		panic("closed twice")
	}
	return nil
}

// A rig is a cache, and its loader. A model's path is its size, or else it has modelSize.
type rig struct {
	*testing.T
	*Cache[*model]
	handle *berth.Handle

	estimate berth.Size                                   // in place of the true size
	onLoad   func(ctx context.Context, path string) error // called first
}

func newRig(t *testing.T, o Options) *rig {
	r := &rig{T: t, handle: testenv.Must(berthtest.New(t).Manager().Handle(berth.CPU()))}
	r.ok(r.handle.SetLimit(limit))
	r.Cache = testenv.Must(New(r.handle, r, o))
	t.Cleanup(func() {
		r.ok(r.Close())
		if s, c := r.handle.Stats(), r.Stats(); s.Live+s.SetAside+c.Bytes != 0 || c.Models+c.Waiting != 0 {
			t.Errorf("after Close: %+v\n%+v", s, c)
		}
	})
	return r
}

func sizeOf(path string) berth.Size {
	if size, err := berth.ParseSize(path); err == nil {
		return size
	}
	return modelSize
}

func (r *rig) Size(path string) (berth.Size, error) {
	if r.estimate != 0 {
		return r.estimate, nil
	}
	return sizeOf(path), nil
}

func (r *rig) Load(ctx context.Context, s *berth.Scope, path string) (*model, error) {
	if r.onLoad != nil {
		if err := r.onLoad(ctx, path); err != nil {
			return nil, err
		}
	}
	weights, err := s.Empty(berth.Uint8, int(sizeOf(path)))
	return &model{path: path, weights: weights}, err
}

func (r *rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) get(path string) (*model, func()) {
	r.Helper()
	m, release, err := r.Get(r.Context(), path)
	r.ok(err)
	return m, release
}

func (r *rig) touch(paths ...string) {
	r.Helper()
	for _, path := range paths {
		_, release := r.get(path)
		release()
	}
}

// start gets and releases a model in the background.
func (r *rig) start(ctx context.Context, path string) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, release, err := r.Get(ctx, path)
		release()
		done <- err
	}()
	return done
}

func (r *rig) awaitWaiting(n int) {
	r.Helper()
	testenv.Eventually(r, fmt.Sprint(n, " callers to wait"), func() bool { return r.Stats().Waiting == n })
}

// keys lists the entries that match.
func (r *rig) keys(match func(*entry[*model]) bool) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	var keys []string
	for key, e := range r.entries {
		if match(e) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return strings.Join(keys, " ")
}

func (r *rig) wantLoaded(want string) {
	r.Helper()
	if got := r.keys(func(e *entry[*model]) bool { return e.state == loaded }); got != want {
		r.Errorf("loaded: %q, want %q", got, want)
	}
}

func TestLoadsOnceForConcurrentCallers(t *testing.T) {
	r := newRig(t, Options{})
	proceed := make(chan struct{})
	r.onLoad = func(context.Context, string) error { <-proceed; return nil }
	first, cancel := context.WithCancel(t.Context())
	impatient := r.start(first, "a")
	testenv.Eventually(t, "the load to begin", func() bool { return r.Stats().Bytes > 0 })
	others := []<-chan error{r.start(t.Context(), "a"), r.start(t.Context(), "./a")}
	r.awaitWaiting(3)
	cancel()
	if err := <-impatient; !errors.Is(err, context.Canceled) || errors.Is(err, berth.ErrOutOfMemory) {
		t.Errorf("giving up on a load gave %v", err)
	}
	close(proceed)
	for _, done := range others {
		r.ok(<-done)
	}
	r.touch("a")
	if s := r.Stats(); s.Loads != 1 || s.Misses != 3 || s.Hits != 1 || s.Bytes != modelSize || s.InUse != 0 {
		t.Errorf("%+v", s)
	}
}

func TestEvictsTheLeastRecentlyUsedIdleModel(t *testing.T) {
	r := newRig(t, Options{})
	a, release := r.get("a")
	r.touch("b", "c", "b", "d")
	r.wantLoaded("a b d")
	release()
	release()
	r.touch("16MiB")
	r.wantLoaded("16MiB a")
	if s := r.Stats(); s.Evictions != 3 || a.closed.Load() {
		t.Errorf("%+v", s)
	}
}

func TestWaitsForRoom(t *testing.T) {
	r := newRig(t, Options{})
	_, release := r.get("24MiB")
	ctx, cancel := context.WithCancel(t.Context())
	done := r.start(ctx, "a")
	r.awaitWaiting(1)
	cancel()
	if err := <-done; !errors.Is(err, context.Canceled) || !errors.Is(err, berth.ErrOutOfMemory) {
		t.Errorf("a cancelled wait gave %v", err)
	}
	r.touch("24MiB") // it is no longer drained
	done = r.start(t.Context(), "a")
	r.awaitWaiting(1)
	release()
	r.ok(<-done)

	_, _, err := r.Get(t.Context(), "29MiB")
	if _, ok := errors.AsType[*berth.OutOfMemoryError](err); !ok {
		t.Errorf("a model above the limit gave %v", err)
	}
	r.wantLoaded("a")
	r.touch("28MiB") // one model needs no spare room
}

func TestBusyModelsCannotKeepOthersOut(t *testing.T) {
	r := newRig(t, Options{})
	_, release := r.get("24MiB")
	cold := r.start(t.Context(), "a")
	testenv.Eventually(t, "the model to be drained", func() bool {
		return r.keys(func(e *entry[*model]) bool { return e.draining }) != ""
	})
	hot := r.start(t.Context(), "24MiB")
	r.awaitWaiting(2)
	release()
	r.ok(errors.Join(<-cold, <-hot))
	if s := r.Stats(); s.Loads != 3 {
		t.Errorf("%+v", s)
	}
}

func TestOtherUsersOfTheDeviceEvictToo(t *testing.T) {
	r := newRig(t, Options{})
	r.touch("a", "b", "c")
	tensor := testenv.Must(r.handle.Empty(berth.Uint8, 8<<20))
	defer func() { r.ok(tensor.Free()) }()
	r.wantLoaded("b c")
	s := testenv.Must(r.handle.Reserve(t.Context(), 8*berth.MiB))
	defer s.Close()
	r.wantLoaded("c")
	r.touch("d")
	r.wantLoaded("d")
}

func TestUseKeepsRoomForTheRequest(t *testing.T) {
	r := newRig(t, Options{})
	r.touch("a", "b", "c")
	r.ok(r.Use(t.Context(), "a", 16*berth.MiB, func(m *model, s *berth.Scope) error {
		_, err := s.Empty(berth.Uint8, 16<<20)
		return err
	}))
	r.wantLoaded("a")
	for _, room := range []berth.Size{24 * berth.MiB, berth.GiB} {
		err := r.Use(t.Context(), "a", room, func(*model, *berth.Scope) error { return nil })
		if _, ok := errors.AsType[*berth.OutOfMemoryError](err); !ok {
			t.Errorf("a request of %v gave %v", room, err)
		}
	}
	if err := r.Use(t.Context(), "a", 0, func(*model, *berth.Scope) error { return fs.ErrClosed }); err != fs.ErrClosed { //nolint:errorlint // it must not be wrapped
		t.Errorf("got %v", err)
	}
}

func TestManyCallers(t *testing.T) {
	r := newRig(t, Options{IdleTimeout: time.Millisecond})
	paths := []string{"a", "b", "c", "d", "e", "f", "2MiB", "4MiB", "12MiB", "16MiB"}
	each := 20
	if testenv.Long() {
		each = 1000
	}
	var wg sync.WaitGroup
	for client := range uint64(64) {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(1, client))
			for i := range each {
				path, room := paths[random.IntN(1+random.IntN(len(paths)))], berth.KiB<<random.IntN(14)
				ctx, cancel := context.WithCancel(t.Context())
				if i%5 == 4 {
					go cancel()
				}
				err := r.Use(ctx, path, room, func(m *model, s *berth.Scope) error {
					_, err := s.Empty(berth.Uint8, int(room))
					runtime.Gosched()
					if m.closed.Load() || m.path != path {
						t.Errorf("asked for %s and got %s, closed: %v", path, m.path, m.closed.Load())
					}
					return err
				})
				if err != nil && (i%5 != 4 || !errors.Is(err, context.Canceled)) {
					t.Error(err)
				}
				cancel()
			}
		})
	}
	wg.Wait()
	if s, c := r.handle.Stats(), r.Stats(); s.PeakLive > limit || c.LoadErrors > 0 {
		t.Errorf("%+v\n%+v", s, c)
	}
}

func TestIdleTimeout(t *testing.T) {
	r := newRig(t, Options{IdleTimeout: time.Millisecond})
	_, release := r.get("a")
	defer release()
	r.touch("b")
	testenv.Eventually(t, "the idle model's pages to go", func() bool { return r.handle.Stats().Reserved == modelSize })
	r.wantLoaded("a")
	if s := r.Stats(); s.Expirations != 1 {
		t.Errorf("%+v", s)
	}
}

func TestFailedLoadsAreNotRemembered(t *testing.T) {
	r := newRig(t, Options{})
	r.onLoad = func(context.Context, string) error { return fs.ErrNotExist }
	if _, _, err := r.Get(t.Context(), "a"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v", err)
	}
	r.onLoad = func(context.Context, string) error { panic("bad header") }
	if _, _, err := r.Get(t.Context(), "a"); err == nil || !strings.Contains(err.Error(), "bad header") {
		t.Errorf("got %v", err)
	}
	r.onLoad = nil
	r.touch("a")
	if s := r.Stats(); s.LoadErrors != 2 || s.Bytes != modelSize {
		t.Errorf("%+v", s)
	}
}

func TestEstimateThatIsTooLow(t *testing.T) {
	r := newRig(t, Options{})
	r.estimate = berth.KiB
	_, release := r.get("20MiB")
	done := r.start(t.Context(), "a")
	r.ok(<-done)
	done = r.start(t.Context(), "16MiB")
	testenv.Eventually(t, "the load to be refused", func() bool { return r.handle.Stats().OOMs > 0 })
	release()
	r.ok(<-done)
	if s := r.Stats(); s.Bytes != 16*berth.MiB {
		t.Errorf("%+v", s)
	}
}

func TestChangedFileIsLoadedAgain(t *testing.T) {
	h := testenv.Must(berthtest.New(t).Manager().Handle(berth.CPU()))
	read := LoadFunc[[]byte](func(_ context.Context, _ *berth.Scope, path string) ([]byte, error) { return os.ReadFile(path) })
	c := testenv.Must(New(h, read, Options{}))
	defer c.Close()
	path := filepath.Join(t.TempDir(), "model")
	want := func(content string) {
		t.Helper()
		got, release, err := c.Get(t.Context(), path)
		defer release()
		if err != nil || string(got) != content || c.Stats().Bytes != berth.Size(len(content)) {
			t.Errorf("got %q, %v; %+v", got, err, c.Stats())
		}
	}
	if _, _, err := c.Get(t.Context(), path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gave %v", err)
	}
	for _, content := range []string{"old", "newer"} {
		if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
		want(content)
	}
	if err := os.Remove(path); err != nil {
		t.Fatal(err)
	}
	want("newer")
	// The loader took nothing from its scope, so the model is charged.
	testenv.Eventually(t, "the charge to be that of the file", func() bool { return h.Stats().Live == 5 })
}

func TestCloseEndsLoadsAndLeavesHeldModels(t *testing.T) {
	r := newRig(t, Options{})
	held, release := r.get("a")
	r.onLoad = func(ctx context.Context, _ string) error { <-ctx.Done(); return ctx.Err() }
	waiters := []<-chan error{r.start(t.Context(), "b"), r.start(t.Context(), "24MiB")}
	r.awaitWaiting(2)
	r.ok(r.Close())
	for _, done := range append(waiters, r.start(t.Context(), "a")) {
		if err := <-done; !errors.Is(err, berth.ErrClosed) {
			t.Errorf("got %v", err)
		}
	}
	wasClosed := held.closed.Load()
	release()
	if wasClosed || !held.closed.Load() {
		t.Errorf("closed before the release: %v, and after: %v", wasClosed, held.closed.Load())
	}
	if reserved := r.handle.Stats().Reserved; reserved > 0 {
		t.Errorf("%v is not given back", reserved)
	}
}

func TestDroppedReleaseIsALeak(t *testing.T) {
	config := berthtest.New(t).Config()
	config.Logger = slog.New(slog.DiscardHandler)
	m := testenv.Must(berth.New(config))
	defer m.Close()
	r := &rig{T: t, handle: testenv.Must(m.Handle(berth.CPU()))}
	r.Cache = testenv.Must(New(r.handle, r, Options{}))
	r.touch("a")
	r.get("b")
	testenv.Eventually(t, "the leak to be counted", func() bool {
		runtime.GC()
		return r.handle.Stats().Leaks == 1
	})
	r.wantLoaded("a b")
}

func TestMisuse(t *testing.T) {
	r := newRig(t, Options{})
	var none *Cache[*model]
	_, release, nilCache := none.Get(t.Context(), "a")
	release()
	_, _, nilContext := r.Get(nil, "a") //nolint:staticcheck // that is the test
	_, nilHandle := New(nil, r, Options{})
	_, nilLoader := New[int](r.handle, nil, Options{})
	_, negative := New(r.handle, r, Options{IdleTimeout: -1})
	for i, err := range []error{nilCache, nilContext, nilHandle, nilLoader, negative, r.Use(t.Context(), "a", 0, nil)} {
		if err == nil || !strings.HasPrefix(err.Error(), "modelcache: ") {
			t.Errorf("case %d gave %v", i, err)
		}
	}
}
