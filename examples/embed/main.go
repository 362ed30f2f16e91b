// Command embed serves embeddings from any number of ONNX transformers, within a fixed amount of memory.
//
//	go run ./examples/embed -mem 256MiB a.onnx b.onnx
//	curl localhost:8080/embed -d '{"model": "b.onnx", "tokens": [[101, 7592, 102], [101, 102]]}'
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"gonum.org/v1/gonum/floats"

	"github.com/berth/berth"
	"github.com/berth/berth/berthprof"
	"github.com/berth/berth/berthprom"
	"github.com/berth/berth/modelcache"
	"github.com/berth/berth/onnx"
)

func main() {
	budget := berth.GiB
	flag.Var(&budget, "mem", "memory for all models and requests")
	addr := flag.String("addr", "localhost:8080", "address to listen on")
	device := flag.String("device", "cpu", "cpu, cuda, cuda:N or auto")
	idle := flag.Duration("idle", 5*time.Minute, "drop a model that is not used for this long")
	flag.Parse()
	if flag.NArg() == 0 {
		log.Fatal("usage: embed [-addr ADDRESS] [-device DEVICE] [-mem SIZE] [-idle TIME] MODEL.onnx...")
	}
	m := must(berth.New(berth.Config{RecordStacks: true})) // so that the profile says where tensors were made
	h := must(m.Handle(must(m.Ensure(*device))))

	// The lease keeps other jobs out of this memory, until the process ends. The limit keeps us inside it.
	log.Printf("taking %v of %v; if this waits, berth top shows the line", budget, h.Device())
	must(m.Acquire(context.Background(), berth.LeaseRequest{Bytes: budget, Among: []berth.Device{h.Device()}}))
	trial := must(onnx.Load(m, flag.Arg(0), onnx.Options{Device: h.Device()})) // so that a missing runtime shows now
	if err := errors.Join(trial.Close(), h.EmptyCache(), h.SetLimit(budget)); err != nil {
		log.Fatal(err)
	}
	cache := must(modelcache.New(h, onnx.Loader{Manager: m}, modelcache.Options{IdleTimeout: *idle}))

	prometheus.MustRegister(berthprom.NewCollector(m), berthprom.NewCacheCollector(cache))
	http.Handle("POST /embed", &server{cache, flag.Args()})
	http.Handle("GET /metrics", promhttp.Handler())
	http.HandleFunc("GET /debug/pprof/tensors", func(w http.ResponseWriter, _ *http.Request) { _ = berthprof.Write(w, m) })
	log.Printf("serving on http://%s", *addr)
	log.Fatal((&http.Server{Addr: *addr, ReadTimeout: time.Minute}).ListenAndServe())
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

type server struct {
	cache *modelcache.Cache[*onnx.Model]
	paths []string // the only files that clients may ask for; the first is the default
}

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Model  string
		Tokens [][]int64 // from the model's tokenizer, one list for each text
	}
	err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 1<<20)).Decode(&request)
	// A model would count a negative id from the end, and wrap a larger one round.
	isBad := func(ids []int64) bool { return len(ids) == 0 || slices.Min(ids) < 0 || slices.Max(ids) >= 1<<31 }
	if err != nil || len(request.Tokens) == 0 || len(request.Tokens) > 1024 || slices.ContainsFunc(request.Tokens, isBad) {
		http.Error(w, `send 1 to 1024 lists of token ids in at most 1 MiB, as {"tokens": [[101, 102]]}`, http.StatusBadRequest)
		return
	}
	path := cmp.Or(request.Model, s.paths[0])
	if !slices.Contains(s.paths, path) {
		http.Error(w, fmt.Sprintf("there is no model %q; the models are %q", path, s.paths), http.StatusNotFound)
		return
	}
	embeddings := make([][]float64, len(request.Tokens))
	for i, ids := range request.Tokens {
		// Use waits for the model and for room for the inputs, and Run for the rest. So any number of clients may call.
		room := berth.Size(4 * 2 * 8 * len(ids)) // four inputs of int64, each also converted
		err := s.cache.Use(r.Context(), path, room, func(model *onnx.Model, scope *berth.Scope) (err error) {
			embeddings[i], err = embed(r.Context(), model, scope, ids)
			return err
		})
		if errors.Is(err, berth.ErrOutOfMemory) {
			http.Error(w, err.Error(), http.StatusInsufficientStorage)
			return
		}
		if err != nil { // such as a token or a length that the model does not have
			http.Error(w, err.Error(), http.StatusUnprocessableEntity)
			return
		}
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(map[string][][]float64{"embeddings": embeddings}) // the client may have left
}

// embed returns the direction of the mean of the tokens' states. Its tensors go with the scope.
func embed(ctx context.Context, model *onnx.Model, s *berth.Scope, ids []int64) ([]float64, error) {
	features := map[string][]int64{"input_ids": ids}
	for i := range ids {
		features["attention_mask"] = append(features["attention_mask"], 1)
		features["token_type_ids"] = append(features["token_type_ids"], 0)
		features["position_ids"] = append(features["position_ids"], int64(i))
	}
	inputs := map[string]*berth.Tensor{}
	for _, port := range model.Inputs() {
		t, err := berth.FromSlice(s, features[port.Name], 1, len(ids))
		if err == nil {
			inputs[port.Name], err = t.Convert(s, port.DType)
		}
		if err != nil {
			return nil, fmt.Errorf("this server cannot make the input %q: %w", port.Name, err)
		}
	}
	// A model from sentence-transformers pools for itself.
	ports := model.Outputs()
	name := ports[max(0, slices.IndexFunc(ports, func(p onnx.Port) bool { return p.Name == "sentence_embedding" }))].Name
	outputs, err := model.Run(ctx, s, inputs, name)
	if err != nil {
		return nil, err
	}
	states, err := berth.Values[float64](outputs[name])
	if err != nil {
		return nil, err
	}
	shape := outputs[name].Shape()
	sum := make([]float64, shape[len(shape)-1])
	for state := range slices.Chunk(states, len(sum)) {
		floats.Add(sum, state)
	}
	floats.Scale(1/max(floats.Norm(sum, 2), 1e-12), sum)
	return sum, nil
}
