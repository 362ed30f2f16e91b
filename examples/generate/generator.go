package main

// The model takes the keys and values of all earlier tokens, its KV cache, and returns them
// with the new tokens' added. So each step's outputs are the next step's inputs, and nothing
// is copied between steps.
//
// A cache grows with every token. If each generation took memory as it went, several could
// fill the limit half done and none could finish. So each reserves its largest cache first.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth"
	"github.com/berth/berth/onnx"
)

type tensors = map[string]*berth.Tensor

type generator struct {
	handle *berth.Handle
	model  *onnx.Model
	count  int   // the most tokens to add
	stop   int64 // the token that ends a text

	past           []onnx.Port // the inputs that hold the cache: [batch, heads, tokens, width]
	takesPositions bool
	cacheBytes     berth.Size // for each token
	logitBytes     berth.Size // for each token
}

const pastPrefix, presentPrefix = "past_key_values", "present"

func (g *generator) readPorts() error {
	for _, p := range g.model.Inputs() {
		g.takesPositions = g.takesPositions || p.Name == "position_ids"
		if !strings.HasPrefix(p.Name, pastPrefix) {
			continue
		}
		if len(p.Shape) != 4 || p.Shape[1] < 0 || p.Shape[3] < 0 {
			return fmt.Errorf("input %q has shape %v, not [batch, heads, tokens, width]", p.Name, p.Shape)
		}
		g.past = append(g.past, p)
		g.cacheBytes += berth.Size(p.Shape[1]*p.Shape[3]) * p.DType.ItemSize()
	}
	for _, p := range g.model.Outputs() {
		if p.Name == "logits" && len(p.Shape) == 3 {
			g.logitBytes = berth.Size(max(p.Shape[2], 1)) * p.DType.ItemSize()
		}
	}
	if len(g.past) == 0 || g.logitBytes == 0 {
		return errors.New(`the model must take "past_key_values" and return "logits"; export it with export.py`)
	}
	return nil
}

// roomFor is the most that a generation's tensors take. During a step, both the old cache
// and the new one exist. Run finds room for the model's intermediates by itself.
func (g *generator) roomFor(prompt []int64) berth.Size {
	return 2*g.cacheBytes*berth.Size(len(prompt)+g.count) + g.logitBytes*berth.Size(len(prompt)+1)
}

// generate returns the most likely continuation of a prompt, token by token.
func (g *generator) generate(ctx context.Context, prompt []int64) (text []int64, err error) {
	s, err := g.handle.Reserve(ctx, g.roomFor(prompt))
	if err != nil {
		return nil, err
	}
	defer s.Close()

	cache := tensors{}
	for _, p := range g.past {
		if cache[p.Name], err = s.Empty(p.DType, 1, p.Shape[1], 0, p.Shape[3]); err != nil {
			return nil, err
		}
	}
	seen, fresh := 0, prompt
	for len(text) < g.count && !slices.Contains(text, g.stop) {
		token, err := g.step(ctx, s, cache, seen, fresh)
		if err != nil {
			return nil, err
		}
		text = append(text, token)
		seen += len(fresh)
		fresh = []int64{token}
	}
	return text, nil
}

// step shows the model the fresh tokens, replaces the cache's tensors, and returns the next token.
func (g *generator) step(ctx context.Context, parent *berth.Scope, cache tensors, seen int, fresh []int64) (int64, error) {
	s := berth.NewScope(parent)
	defer s.Close()
	// The old cache goes with this step.
	if err := s.Track("", cache); err != nil {
		return 0, err
	}
	inputs, err := g.inputs(s, cache, seen, fresh)
	if err != nil {
		return 0, err
	}
	outputs, err := g.model.Run(ctx, s, inputs)
	if err != nil {
		return 0, err
	}
	for name := range cache {
		cache[name] = outputs[strings.Replace(name, pastPrefix, presentPrefix, 1)]
	}
	if err := s.Keep(cache); err != nil {
		return 0, err
	}

	last, err := outputs["logits"].Narrow(s, 1, len(fresh)-1, len(fresh))
	if err != nil {
		return 0, err
	}
	logits, err := berth.Values[float32](last) // which widens half floats
	if err != nil {
		return 0, err
	}
	token := slices.Index(logits, slices.Max(logits))
	if token < 0 {
		return 0, errors.New("the model's logits are not numbers; it may overflow in float16")
	}
	return int64(token), nil
}

func (g *generator) inputs(s *berth.Scope, cache tensors, seen int, fresh []int64) (inputs tensors, err error) {
	rows := map[string][]int64{"input_ids": fresh, "attention_mask": slices.Repeat([]int64{1}, seen+len(fresh))}
	if g.takesPositions {
		for i := range fresh {
			rows["position_ids"] = append(rows["position_ids"], int64(seen+i))
		}
	}
	inputs = maps.Clone(cache)
	for name, row := range rows {
		if inputs[name], err = berth.FromSlice(s, row, 1, -1); err != nil {
			return nil, err
		}
	}
	return inputs, nil
}
