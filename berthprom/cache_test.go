package berthprom

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/modelcache"
)

func TestCacheCollector(t *testing.T) {
	h := testenv.Must(berthtest.New(t).Manager().Handle(berth.CPU()))
	read := modelcache.LoadFunc[[]byte](func(_ context.Context, _ *berth.Scope, path string) ([]byte, error) { return os.ReadFile(path) })
	cache := testenv.Must(modelcache.New(h, read, modelcache.Options{}))
	defer cache.Close()
	path := filepath.Join(t.TempDir(), "model")
	if err := os.WriteFile(path, make([]byte, 4096), 0o644); err != nil {
		t.Fatal(err)
	}
	for range 3 {
		_, release, err := cache.Get(t.Context(), path)
		if err != nil {
			t.Fatal(err)
		}
		release()
	}
	collector := NewCacheCollector(cache)
	if problems, err := testutil.CollectAndLint(collector); err != nil || len(problems) > 0 {
		t.Errorf("%v, %v", problems, err)
	}
	const want = `
# HELP berth_model_cache_bytes Memory that models hold, or that is reserved for loads.
# TYPE berth_model_cache_bytes gauge
berth_model_cache_bytes{device="cpu"} 4096
# HELP berth_model_cache_hits_total Callers whose model was loaded already.
# TYPE berth_model_cache_hits_total counter
berth_model_cache_hits_total{device="cpu"} 2
`
	if err := testutil.CollectAndCompare(collector, strings.NewReader(want), "berth_model_cache_bytes", "berth_model_cache_hits_total"); err != nil {
		t.Error(err)
	}
}
