//go:build !berth_static

package onnx

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"sync"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/modelcache"
)

// resident reads VmRSS or VmHWM, its peak.
func resident(field string) berth.Size {
	status := testenv.Must(os.ReadFile("/proc/self/status"))
	kib := regexp.MustCompile(field + `:\s+(\d+)`).FindSubmatch(status)[1]
	return berth.Size(testenv.Must(strconv.Atoi(string(kib)))) * berth.KiB
}

// links returns n paths of the named models in turn.
func links(r *rig, n int, names ...string) []string {
	dir := r.TempDir()
	paths := make([]string, n)
	for i := range paths {
		paths[i] = filepath.Join(dir, fmt.Sprintf("%d.onnx", i))
		r.ok(os.Symlink(modelPath(r, names[i%len(names)]), paths[i]))
	}
	return paths
}

func (r *rig) newCache() *modelcache.Cache[*Model] {
	cache := testenv.Must(modelcache.New(r.cpu, Loader{Manager: r.manager}, modelcache.Options{}))
	r.Cleanup(func() { r.ok(cache.Close()) })
	return cache
}

func TestResidentMemoryFollowsTheLimit(t *testing.T) {
	if !inChild(t) {
		return
	}
	const limit, file = 112 * berth.MiB, 32 * berth.MiB
	r := newRig(t)
	r.ok(r.cpu.SetLimit(limit))
	r.load("mlp") // the idle process has the runtime's code
	paths := links(r, 10, "heavy_matrix", "heavy_kernel", "heavy_table")
	idle := resident("VmRSS")

	cache := r.newCache()
	rounds := 1
	if testenv.Long() {
		rounds = 20
	}
	var wg sync.WaitGroup
	for _, path := range paths {
		wg.Go(func() {
			for range rounds {
				err := cache.Use(t.Context(), path, 64*berth.KiB, func(model *Model, s *berth.Scope) error {
					p := model.Inputs()[0]
					p.Shape[0] = 1
					_, err := model.Run(t.Context(), s, tensors{"x": testenv.Must(berth.Zeros(s, p.DType, p.Shape...))})
					return err
				})
				if err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	if s, c := r.cpu.Stats(), cache.Stats(); c.Models != 3 || s.Overdrafts > 0 {
		t.Errorf("%+v\n%+v", c, s)
	}
	r.ok(cache.Close())
	peak, end := resident("VmHWM")-idle, resident("VmRSS")-idle
	t.Logf("above the idle process: %v at the peak, %v at the end", peak, end)
	if peak > limit*5/4+file || end > 32*berth.MiB {
		t.Fail()
	}
}

// Three models fill the limit, and each run needs the room of one of them.
func TestRunsMakeTheCacheEvict(t *testing.T) {
	r := newRig(t)
	r.ok(r.cpu.SetLimit(112 * berth.MiB))
	r.onSleep(50, func() {})
	cache := r.newCache()
	paths := append(links(r, 3, "heavy_table"), modelPath(t, "outer"))
	for _, path := range paths {
		_, release, err := cache.Get(t.Context(), path)
		r.ok(err)
		release()
	}
	outer, release, err := cache.Get(t.Context(), paths[3])
	r.ok(err)
	defer release()
	for range 2 {
		testenv.Must(r.runOnes(t.Context(), outer, 3000)) // 34 MiB
	}
	if s, c := r.cpu.Stats(), cache.Stats(); c.Models != 3 || s.Overdrafts > 0 {
		t.Errorf("%+v\n%+v", c, s)
	}

	// The cache now leaves that room free.
	_, release, err = cache.Get(t.Context(), paths[0])
	r.ok(err)
	release()
	if c := cache.Stats(); c.Models != 3 {
		t.Errorf("%+v", c)
	}
}

// The file has 4 MiB of halves, which become 8 MiB of floats.
func TestCacheLearnsThatAModelIsLargerThanItsFile(t *testing.T) {
	const limit = 22 * berth.MiB
	r := newRig(t)
	r.ok(r.cpu.SetLimit(limit))
	cache := r.newCache()
	paths := links(r, 4, "halves")
	for round := range 2 {
		overdrafts := r.cpu.Stats().Overdrafts
		for _, path := range paths {
			_, release, err := cache.Get(t.Context(), path)
			r.ok(err)
			release()
			if s := r.cpu.Stats(); s.Live > limit || (round > 0 && s.Overdrafts > overdrafts) {
				t.Errorf("round %d: %+v", round, s)
			}
		}
	}
}
