// Command generate continues prompts with a language model in ONNX format, all at once
// and within a fixed amount of memory. Prompts and results are token ids.
//
//	python examples/generate/export.py model.onnx
//	go run ./examples/generate -mem 64MiB model.onnx 1,15,43 1,99
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"strconv"
	"strings"
	"sync"

	"github.com/berth/berth"
	"github.com/berth/berth/onnx"
)

func main() {
	log.SetFlags(0)
	budget := berth.GiB
	flag.Var(&budget, "mem", "memory for the model and all generations")
	device := flag.String("device", "cpu", "cpu, cuda, cuda:N or auto")
	count := flag.Int("n", 32, "the most tokens to add to each prompt")
	stop := flag.Int64("stop", -1, "the token that ends a text")
	flag.Parse()
	if flag.NArg() < 2 || *count < 1 || *count > 1<<20 {
		log.Fatal("usage: generate [-device DEVICE] [-mem SIZE] [-n 1..1048576] [-stop ID] MODEL.onnx ID,ID,...")
	}
	prompts, err := parsePrompts(flag.Args()[1:])
	if err != nil {
		log.Fatal(err)
	}
	g, err := newGenerator(berth.Default(), *device, budget, flag.Arg(0))
	if err != nil {
		log.Fatal(err)
	}
	g.count, g.stop = *count, *stop
	texts, err := g.generateAll(context.Background(), prompts)
	for _, tokens := range texts { // one that failed is empty
		fmt.Println(tokens)
	}
	if err := errors.Join(err, g.model.Close()); err != nil {
		log.Fatal(err)
	}
}

func parsePrompts(args []string) ([][]int64, error) {
	prompts := make([][]int64, len(args))
	for i, arg := range args {
		for word := range strings.SplitSeq(arg, ",") {
			id, err := strconv.ParseUint(strings.TrimSpace(word), 10, 31)
			if err != nil {
				return nil, fmt.Errorf("the prompt %q is not a list of token ids, such as 1,15,43", arg)
			}
			prompts[i] = append(prompts[i], int64(id))
		}
	}
	return prompts, nil
}

func newGenerator(m *berth.Manager, device string, budget berth.Size, path string) (*generator, error) {
	d, err := m.Ensure(device)
	if err != nil {
		return nil, err
	}
	h, err := m.Handle(d)
	if err != nil {
		return nil, err
	}
	if err := h.SetLimit(budget); err != nil {
		return nil, err
	}
	model, err := onnx.Load(m, path, onnx.Options{Device: d})
	if err != nil {
		return nil, err
	}
	g := &generator{handle: h, model: model}
	if err := g.readPorts(); err != nil {
		return nil, errors.Join(err, model.Close())
	}
	return g, nil
}

// generateAll starts every prompt at once. Those that find no room wait for the others.
func (g *generator) generateAll(ctx context.Context, prompts [][]int64) ([][]int64, error) {
	texts := make([][]int64, len(prompts))
	errs := make([]error, len(prompts))
	var wg sync.WaitGroup
	for i, prompt := range prompts {
		wg.Go(func() { texts[i], errs[i] = g.generate(ctx, prompt) })
	}
	wg.Wait()
	return texts, errors.Join(errs...)
}
