package main

// This is examples/embed as one would write it with onnxruntime_go and its default settings.
// The cache holds three sessions, loads each once for all who wait, and evicts the least
// recently used idle one.

import (
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"slices"
	"sync"
	"time"

	peer "github.com/yalue/onnxruntime_go"
)

var (
	bertInputs  = []string{"input_ids", "attention_mask"}
	bertOutputs = []string{"last_hidden_state"}
)

type peerModel struct {
	once    sync.Once
	session *peer.DynamicAdvancedSession
	users   int
	lastUse time.Time
}

type peerCache struct {
	mu      sync.Mutex
	changed sync.Cond
	models  map[string]*peerModel
	loads   int
}

func (c *peerCache) get(path string) *peerModel {
	c.mu.Lock()
	for c.models[path] == nil && len(c.models) >= 3 && !c.evictLocked(0) {
		c.changed.Wait()
	}
	if c.models[path] == nil {
		c.models[path] = &peerModel{}
		c.loads++
		c.changed.Broadcast()
	}
	m := c.models[path]
	m.users++
	c.mu.Unlock()
	m.once.Do(func() { m.session = must(peer.NewDynamicAdvancedSession(path, bertInputs, bertOutputs, nil)) })
	return m
}

func (c *peerCache) release(m *peerModel) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m.users--
	m.lastUse = time.Now()
	if m.users == 0 {
		c.changed.Broadcast()
	}
}

// evictLocked closes the least recently used model that has been idle for that long.
func (c *peerCache) evictLocked(idle time.Duration) bool {
	oldest := ""
	for path, m := range c.models {
		isOlder := oldest == "" || m.lastUse.Before(c.models[oldest].lastUse)
		if m.users == 0 && time.Since(m.lastUse) >= idle && isOlder {
			oldest = path
		}
	}
	if oldest == "" {
		return false
	}
	check(c.models[oldest].session.Destroy())
	delete(c.models, oldest)
	return true
}

func (c *peerCache) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Model  string
		Tokens [][]int64
	}
	check(json.NewDecoder(r.Body).Decode(&request))
	ids := request.Tokens[0]
	inputs := []peer.Value{peerRow(ids), peerRow(slices.Repeat([]int64{1}, len(ids)))}
	outputs := []peer.Value{nil}
	m := c.get(request.Model)
	check(m.session.Run(inputs, outputs))
	c.release(m)
	defer destroy(inputs[0], inputs[1], outputs[0])

	states := outputs[0].(*peer.Tensor[float32]).GetData()
	sum := make([]float64, len(states)/len(ids))
	for i, v := range states {
		sum[i%len(sum)] += float64(v)
	}
	var norm float64
	for _, v := range sum {
		norm = math.Hypot(norm, v)
	}
	for i := range sum {
		sum[i] /= norm
	}
	check(json.NewEncoder(w).Encode(map[string][][]float64{"embeddings": {sum}}))
}

func runPeerServer(args []string) {
	startPeer()
	c := &peerCache{models: map[string]*peerModel{}}
	c.changed.L = &c.mu
	go func() {
		for range time.Tick(idleTimeout / 10) {
			c.mu.Lock()
			c.evictLocked(idleTimeout)
			c.mu.Unlock()
		}
	}()
	http.Handle("POST /embed", c)
	http.HandleFunc("GET /metrics", func(w http.ResponseWriter, _ *http.Request) {
		c.mu.Lock()
		defer c.mu.Unlock()
		fmt.Fprintf(w, "berth_model_cache_models{} %d\nberth_model_cache_loads_total{} %d\n", len(c.models), c.loads)
	})
	check(http.ListenAndServe(args[0], nil))
}
