package main

// examples/embed and the peer's server each get the same requests from 64 clients on
// loopback. Each request is for one of ten models, drawn evenly, and each answer is compared
// with PyTorch's. Memory is the kernel's figure for the server's process. The idle process has
// started ONNX Runtime, holds no model and has answered no request.

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/text"
)

// idleTimeout is when both servers close a model that is not used.
const idleTimeout = 2 * time.Second

type embedding struct {
	Tokens    []int64
	Embedding []float64
}

func compareServers(dir string, small bool) {
	requests := 10000
	if small {
		requests = 200
	}
	models := must(filepath.Glob(filepath.Join(dir, "served*.onnx")))
	file := berth.Size(must(os.Stat(models[0])).Size())
	limit := file * 7 / 2 / berth.MiB * berth.MiB
	fmt.Printf("\na server of %d models of %v, with a limit of %v: 64 clients, %d requests\n", len(models), file, limit, requests)

	table := text.Table{Header: []string{"", "WRONG", "REQUESTS/S", "MEDIAN", "99TH", "LOADS", "IDLE", "PEAK", "MODELS CLOSED"}}
	addr := freeAddress()
	ours := []string{"-addr", addr, "-mem", fmt.Sprint(int64(limit)), "-idle", idleTimeout.String()}
	row, wrong := measureServer(exec.Command(filepath.Join(dir, "embed"), append(ours, models...)...), addr, models, requests)
	table.Rows = append(table.Rows, append([]string{"berth"}, row...))
	addr = freeAddress()
	row, _ = measureServer(exec.Command(must(os.Executable()), "peer-server", addr), addr, models, requests)
	table.Rows = append(table.Rows, append([]string{"onnxruntime_go, a cache of 3"}, row...))
	fmt.Print(table.String())
	fmt.Printf("1.25 times the limit and one file are %v\n", limit*5/4+file)
	if wrong > 0 {
		os.Exit(1)
	}
}

func freeAddress() string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	return listener.Addr().String()
}

func measureServer(server *exec.Cmd, addr string, models []string, requests int) (row []string, wrong int64) {
	var stderr bytes.Buffer
	server.Stderr = &stderr
	check(server.Start())
	defer func() {
		check(server.Process.Kill())
		_ = server.Wait() // it was killed
		if row == nil || wrong > 0 {
			fmt.Fprintf(os.Stderr, "%.2000s\n", &stderr)
		}
	}()
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64}, Timeout: 5 * time.Minute}
	metric := func(name string) string { return readMetric(client, addr, name) }
	await(func() bool { return metric("models") == "0" })
	idle := resident(server.Process.Pid, "VmRSS")

	references := map[string][]embedding{}
	for _, model := range models {
		references[model] = readReferences[embedding](model)
	}
	var failures atomic.Int64
	elapsed, latencies := underLoad(64, requests, func(n int) {
		random := rand.New(rand.NewPCG(1, uint64(n)))
		model := models[random.IntN(len(models))]
		if err := ask(client, addr, model, references[model][random.IntN(len(references[model]))]); err != nil {
			if failures.Add(1) == 1 {
				fmt.Fprintln(os.Stderr, err)
			}
		}
	})
	peak := resident(server.Process.Pid, "VmHWM")
	await(func() bool { return metric("models") == "0" })
	time.Sleep(idleTimeout / 4) // for the last to be closed
	end := resident(server.Process.Pid, "VmRSS")
	return []string{
		fmt.Sprint(failures.Load()), fmt.Sprintf("%.0f", float64(requests)/elapsed.Seconds()),
		text.Duration(median(latencies)), text.Duration(percentile(latencies, 99)), metric("loads_total"),
		idle.String(), "+" + (peak - idle).String(), "+" + (end - idle).String(),
	}, failures.Load()
}

func await(done func() bool) {
	for start := time.Now(); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			panic("the server does not start, or does not close its models")
		}
	}
}

// readMetric returns one of the cache's figures, or "" if the server does not answer.
func readMetric(client *http.Client, addr, name string) string {
	response, err := client.Get("http://" + addr + "/metrics")
	if err != nil {
		return ""
	}
	defer response.Body.Close()
	line := regexp.MustCompile(`(?m)^berth_model_cache_` + name + `\{.*\} (\S+)$`)
	return string(line.FindSubmatch(must(io.ReadAll(response.Body)))[1])
}

// resident reads a process's VmRSS, or VmHWM, which is its peak.
func resident(pid int, field string) berth.Size {
	status := must(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)))
	kib := regexp.MustCompile(field + `:\s+(\d+)`).FindSubmatch(status)[1]
	return berth.Size(must(strconv.Atoi(string(kib)))) * berth.KiB
}

func ask(client *http.Client, addr, model string, want embedding) error {
	request := must(json.Marshal(map[string]any{"model": model, "tokens": [][]int64{want.Tokens}}))
	response, err := client.Post("http://"+addr+"/embed", "application/json", bytes.NewReader(request))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	var got struct{ Embeddings [][]float64 }
	if err != nil || json.Unmarshal(body, &got) != nil || len(got.Embeddings) != 1 {
		return fmt.Errorf("%s: %.300s", response.Status, body)
	}
	if !slices.EqualFunc(got.Embeddings[0], want.Embedding, func(a, b float64) bool { return math.Abs(a-b) < 1e-5 }) {
		return fmt.Errorf("%s gave another embedding than PyTorch", model)
	}
	return nil
}
