package main

// examples/generate and the same loop on onnxruntime_go each continue eight prompts at once.
// A figure is of the whole process, loading included. The first tokens of each text are
// compared with those of transformers.generate.

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	peer "github.com/yalue/onnxruntime_go"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/text"
)

type generation struct{ Prompt, Tokens []int64 }

func compareGenerators(dir string, small bool) {
	rounds, count := 3, "256"
	if small {
		rounds, count = 1, "32"
	}
	ours := filepath.Join(dir, "generate")
	fmt.Printf("\neight generations of %s tokens at once\n", count)
	table := text.Table{Header: []string{"", "MATCH TRANSFORMERS", "TOKENS/S", "PEAK RESIDENT"}}
	for _, c := range []struct {
		name, model string
		command     []string
	}{
		{"berth, float32, 1 GiB", "float32", []string{ours, "-n", count}},
		{"berth, float32, 32 MiB", "float32", []string{ours, "-n", count, "-mem", "32MiB"}},
		{"berth, float16, 1 GiB", "float16", []string{ours, "-n", count}},
		{"berth, float16, 32 MiB", "float16", []string{ours, "-n", count, "-mem", "32MiB"}},
		{"onnxruntime_go, float32", "float32", []string{must(os.Executable()), "peer-generate", count}},
	} {
		model := filepath.Join(dir, c.model+".onnx")
		references := readReferences[generation](model)
		args := append(c.command[1:], model)
		for _, r := range references {
			args = append(args, strings.ReplaceAll(spell(r.Prompt), " ", ","))
		}
		var rates []float64
		var peaks []berth.Size
		matches := len(references)
		for range rounds {
			command := exec.Command(c.command[0], args...)
			command.Stderr = os.Stderr
			start := time.Now()
			out := must(command.Output())
			rates = append(rates, float64(len(bytes.Fields(out)))/time.Since(start).Seconds())
			peaks = append(peaks, berth.Size(command.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)*berth.KiB)
			matches = min(matches, countMatches(string(out), references))
		}
		table.Rows = append(table.Rows, []string{
			c.name, fmt.Sprintf("%d of %d", matches, len(references)), fmt.Sprintf("%.0f", median(rates)), median(peaks).String(),
		})
	}
	fmt.Print(table.String())
}

// spell writes tokens with spaces between them.
func spell(tokens []int64) string { return strings.Trim(fmt.Sprint(tokens), "[]") }

func countMatches(output string, references []generation) (n int) {
	for i, line := range strings.Split(strings.TrimSpace(output), "\n") {
		if strings.HasPrefix(strings.Trim(line, "[]")+" ", spell(references[i].Tokens)+" ") {
			n++
		}
	}
	return n
}

// runPeerGenerator takes a count, a model and prompts.
func runPeerGenerator(args []string) {
	startPeer()
	inputs, outputs, err := peer.GetInputOutputInfo(args[1])
	check(err)
	namesOf := func(ports []peer.InputOutputInfo) (names []string) {
		for _, p := range ports {
			names = append(names, p.Name)
		}
		return names
	}
	session := must(peer.NewDynamicAdvancedSession(args[1], namesOf(inputs), namesOf(outputs), nil))
	texts := make([][]int64, len(args[2:]))
	var wg sync.WaitGroup
	for i, arg := range args[2:] {
		var prompt []int64
		for word := range strings.SplitSeq(arg, ",") {
			prompt = append(prompt, must(strconv.ParseInt(word, 10, 64)))
		}
		wg.Go(func() { texts[i] = peerGenerate(session, inputs[3:], prompt, must(strconv.Atoi(args[0]))) })
	}
	wg.Wait()
	for _, tokens := range texts {
		fmt.Println(tokens)
	}
}

func peerGenerate(session *peer.DynamicAdvancedSession, past []peer.InputOutputInfo, fresh []int64, count int) (text []int64) {
	var cache []peer.Value
	for _, p := range past {
		cache = append(cache, must(peer.NewEmptyTensor[float32](peer.NewShape(1, p.Dimensions[1], 0, p.Dimensions[3]))))
	}
	seen := 0
	for len(text) < count {
		var positions []int64
		for range fresh {
			positions = append(positions, int64(seen))
			seen++
		}
		inputs := append([]peer.Value{peerRow(fresh), peerRow(slices.Repeat([]int64{1}, seen)), peerRow(positions)}, cache...)
		outputs := make([]peer.Value, 1+len(cache))
		check(session.Run(inputs, outputs))
		logits := outputs[0].(*peer.Tensor[float32]).GetData()
		logits = logits[len(logits)-len(logits)/len(fresh):]
		fresh = []int64{int64(slices.Index(logits, slices.Max(logits)))}
		text = append(text, fresh[0])
		destroy(append(inputs, outputs[0])...)
		cache = outputs[1:]
	}
	destroy(cache...)
	return text
}
