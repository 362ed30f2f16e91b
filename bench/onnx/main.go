// Command onnx measures package onnx and the examples beside onnxruntime_go, on one copy of
// ONNX Runtime. See the run script, which also makes the folder of models and programs.
package main

import (
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"

	peer "github.com/yalue/onnxruntime_go"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/ort"
)

var parts = map[string]func(dir string, small bool){
	"requests": compareRequests,
	"limit":    compareLimits,
	"server":   compareServers,
	"generate": compareGenerators,
}

// peerCommands stand in for the examples, in a process of their own.
var peerCommands = map[string]func(args []string){
	"peer-server":   runPeerServer,
	"peer-generate": runPeerGenerator,
}

func main() {
	log.SetFlags(0)
	small := flag.Bool("small", false, "only check that the benchmark works")
	dir := flag.String("dir", "", "the folder that the run script has filled")
	flag.Parse()
	if command := peerCommands[flag.Arg(0)]; command != nil {
		command(flag.Args()[1:])
		return
	}
	part := parts[flag.Arg(0)]
	if part == nil {
		log.Fatalf("there is no part %q; the parts are requests, limit, server and generate", flag.Arg(0))
	}
	fmt.Printf("ONNX Runtime %s\n", must(ort.Open()).Version)
	part(*dir, *small)
	fmt.Println()
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// check panics, so that deferred calls stop the servers.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

// startPeer loads the runtime for onnxruntime_go, once.
func startPeer() {
	if !peer.IsInitialized() {
		peer.SetSharedLibraryPath(must(ort.Open()).Path)
		check(peer.InitializeEnvironment())
	}
}

func newManager() (*berth.Manager, *berth.Handle) {
	config := berth.DefaultConfig()
	config.LedgerDir = ""
	m := must(berth.New(config))
	return m, must(m.Handle(berth.CPU()))
}

// readReferences decodes the answers that lie beside a model.
func readReferences[T any](model string) (references []T) {
	check(json.Unmarshal(must(os.ReadFile(strings.TrimSuffix(model, "onnx")+"json")), &references))
	return references
}

func percentile[T cmp.Ordered](values []T, p int) T {
	return slices.Sorted(slices.Values(values))[len(values)*p/100]
}

func median[T cmp.Ordered](values []T) T { return percentile(values, 50) }
