package modelcache_test

import (
	"context"
	"fmt"
	"log"

	"github.com/berth/berth"
	"github.com/berth/berth/modelcache"
	"github.com/berth/berth/tensorfile"
)

type weights = map[string]*berth.Tensor

// loadWeights makes the tensors in the scope that the cache has reserved room in.
func loadWeights(ctx context.Context, s *berth.Scope, path string) (weights, error) {
	file, err := tensorfile.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return file.Load(ctx, s)
}

// A cache of tensor files. For ONNX models, the loader is onnx.Loader{Manager: m}.
func Example() {
	h, err := berth.Default().Handle(berth.CPU())
	if err != nil {
		log.Fatal(err)
	}
	cache, err := modelcache.New(h, modelcache.LoadFunc[weights](loadWeights), modelcache.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer cache.Close()

	for range 2 {
		model, release, err := cache.Get(context.Background(), "../models/tiny-llama.safetensors")
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(model["lm_head.weight"].Shape())
		release()
	}
	stats := cache.Stats()
	fmt.Println(stats.Loads, "load,", stats.Hits, "hit")
	// Output:
	// [512 128]
	// [512 128]
	// 1 load, 1 hit
}
