//go:build !berth_static

package main

import (
	"bytes"
	"encoding/json"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/modelcache"
	"github.com/berth/berth/onnx"
)

// Two of the three models fit, with their runs. bench/onnx runs the whole command.
const budget = 18 * berth.MiB

// A reference is PyTorch's answer.
type reference struct {
	Tokens    []int64
	Embedding []float64
}

func post(s *server, body string) (int, []byte) {
	w := httptest.NewRecorder()
	s.ServeHTTP(w, httptest.NewRequest("POST", "/embed", strings.NewReader(body)))
	return w.Code, w.Body.Bytes()
}

func check(t *testing.T, s *server, model string, references ...reference) {
	var lists [][]int64
	for _, r := range references {
		lists = append(lists, r.Tokens)
	}
	status, body := post(s, string(testenv.Must(json.Marshal(map[string]any{"model": model, "tokens": lists}))))
	var response struct{ Embeddings [][]float64 }
	if status != http.StatusOK || json.Unmarshal(body, &response) != nil || len(response.Embeddings) != len(references) {
		t.Errorf("status %d: %.300s", status, body)
		return
	}
	for i, r := range references {
		for j, want := range r.Embedding {
			if got := response.Embeddings[i][j]; !(math.Abs(got-want) < 1e-5) {
				t.Errorf("%s, %d tokens: element %d is %v, and PyTorch has %v", model, len(r.Tokens), j, got, want)
				return
			}
		}
	}
}

func TestServer(t *testing.T) {
	t.Setenv(ort.Variable, testenv.Peers(t))
	dir := t.TempDir()
	paths := []string{filepath.Join(dir, "a.onnx"), filepath.Join(dir, "b.onnx"), filepath.Join(dir, "c.onnx")}
	if out, err := exec.Command(testenv.Python(t), append([]string{"export.py", "--references"}, paths...)...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	references := make([][]reference, len(paths))
	for i, path := range paths {
		if err := json.Unmarshal(testenv.Must(os.ReadFile(strings.TrimSuffix(path, "onnx")+"json")), &references[i]); err != nil {
			t.Fatal(err)
		}
	}

	m := berthtest.New(t).Manager()
	h := testenv.Must(m.Handle(berth.CPU()))
	if err := h.SetLimit(budget); err != nil {
		t.Fatal(err)
	}
	s := &server{testenv.Must(modelcache.New(h, onnx.Loader{Manager: m}, modelcache.Options{})), paths}
	defer s.cache.Close()

	t.Run("matches PyTorch", func(t *testing.T) {
		check(t, s, "", references[0]...)
		check(t, s, paths[2], references[2]...)
	})
	t.Run("64 clients", func(t *testing.T) {
		var wg sync.WaitGroup
		for client := range uint64(64) {
			wg.Go(func() {
				random := rand.New(rand.NewPCG(1, client))
				for range 3 {
					i := random.IntN(len(paths))
					check(t, s, paths[i], references[i][random.IntN(len(references[i]))])
				}
			})
		}
		wg.Wait()
		if stats, cache := h.Stats(), s.cache.Stats(); stats.PeakLive > budget || cache.Evictions == 0 {
			t.Errorf("%+v\n%+v", stats, cache)
		}
	})
	t.Run("bad requests", func(t *testing.T) { badRequests(t, s) })
}

func badRequests(t *testing.T, s *server) {
	lists := func(n, length int) string {
		list := "[" + strings.Repeat("1,", length-1) + "1]"
		return `{"tokens": [` + strings.Repeat(list+",", n-1) + list + "]}"
	}
	for _, r := range []struct {
		body   string
		status int
		want   string
	}{
		{`{"tokens": "hello"}`, 400, "lists of token ids"},
		{`{"text": "hello"}`, 400, "lists of token ids"},
		{`{"tokens": [[1], []]}`, 400, "lists of token ids"},
		{`{"tokens": [[1], [-1]]}`, 400, "lists of token ids"},
		{lists(1025, 1), 400, "1 to 1024"},
		{`{"model": "export.py", "tokens": [[1]]}`, 404, "the models are"},
		{`{"tokens": [[99999]]}`, 422, "99999"},
		{lists(1, 600), 422, "a.onnx: "},
		{lists(1, 400000), 507, "limit"},
		{lists(1, 8), 200, "embeddings"},
	} {
		if status, body := post(s, r.body); status != r.status || !bytes.Contains(body, []byte(r.want)) {
			t.Errorf("%.40s: got %d %.300s, want %d %q", r.body, status, body, r.status, r.want)
		}
	}
}
