package ckpt_test

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/ckpt"
	"github.com/berth/berth/internal/testenv"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Pickles in protocol 0, where every value is text.
const tensor = "ctorch._utils\n_rebuild_tensor_v2\n(tR"

func dict(keysAndValues ...string) string {
	s := "("
	for i := 0; i < len(keysAndValues); i += 2 {
		s += "V" + keysAndValues[i] + "\n" + keysAndValues[i+1]
	}
	return s + "d"
}

func object(fields ...string) string {
	return "ctorch.distributed.checkpoint\nC\n(tR" + dict(fields...) + "b"
}

func number(n int) string { return fmt.Sprintf("I%d\n", n) }

// torchFile returns what torch.save writes for a pickled value.
func torchFile(value string) []byte {
	var b bytes.Buffer
	z := zip.NewWriter(&b)
	for _, member := range [][2]string{{"archive/data.pkl", value + "."}, {"archive/version", "tensor data"}} {
		w := testenv.Must(z.CreateHeader(&zip.FileHeader{Name: member[0]}))
		testenv.Must(w.Write([]byte(member[1])))
	}
	if err := z.Close(); err != nil {
		panic(err)
	}
	return b.Bytes()
}

// contentOf returns the bytes that a word in a tree stands for.
func contentOf(word string) []byte {
	const header = `{"w":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}`
	safetensors := append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header+"data"...)
	weights := dict("layer.weight", tensor)
	optimizer := dict("state", dict("m", tensor), "param_groups", "(l")
	full := torchFile(dict("model", weights, "opt", optimizer))
	kind, argument, _ := strings.Cut(word, ":")
	n, _ := strconv.Atoi(argument)
	switch kind {
	case "EMPTY":
		return nil
	case "ZEROS":
		return make([]byte, 5000)
	case "BINARY":
		return bytes.Repeat([]byte{7, 1, 200}, 30)
	case "TORCH":
		return torchFile(dict("global_step", number(n)))
	case "FULL":
		return full
	case "WEIGHTS":
		return torchFile(weights)
	case "OPTIMIZER":
		return torchFile(optimizer)
	case "PREDICTIONS":
		return torchFile(dict("epoch", number(3), "logits", tensor))
	case "STATES": // of DeepSpeed
		return torchFile(dict("module", weights, "dp_world_size", number(n)))
	case "METADATA": // of one shard with WEIGHTS in it
		storage := object("relative_path", "V__0_0.distcp\n", "offset", number(0), "length", number(len(torchFile(weights))))
		return []byte(object("storage_data", "("+object("fqn", "V"+argument+"\n")+storage+"d") + ".")
	case "PICKLE":
		return []byte("\x80\x02" + dict("learning_rate", number(1)) + ".")
	case "CUTPICKLE":
		return []byte("\x80\x02" + dict("learning_rate", number(1)))
	case "SAFETENSORS":
		return safetensors
	case "CUTSAFETENSORS":
		return safetensors[:len(safetensors)-1]
	case "CUTZIP":
		return full[:80]
	case "BADHEADER":
		full[bytes.LastIndex(full, []byte("PK\x03\x04"))] = 0
		return full
	case "BADSTART":
		clear(full[:16])
		return full
	case "BADDATA":
		return bytes.Replace(full, []byte("tensor data"), []byte("tensor date"), 1)
	}
	return []byte(testenv.Must(strconv.Unquote(`"` + strings.ReplaceAll(strings.ReplaceAll(word, `\"`, `\\"`), `"`, `\"`) + `"`)))
}

// build makes a tree in the current folder from entries "PATH [TIME [CONTENT]]" and
// "PATH -> TARGET", separated by semicolons. A path with a final slash is a folder,
// and one with {a,b} stands for several.
func build(t testing.TB, tree string) {
	t.Helper()
	for entry := range strings.SplitSeq(tree, ";") {
		f := strings.Fields(entry)
		if len(f) == 0 {
			continue
		}
		f = append(f, []string{"1", "a-format-of-its-own"}[min(len(f)-1, 2):]...)
		for _, path := range expand(f[0]) {
			buildEntry(t, path, f[1], f[2])
		}
	}
}

func expand(path string) (paths []string) {
	before, rest, ok := strings.Cut(path, "{")
	if !ok {
		return []string{path}
	}
	choices, after, _ := strings.Cut(rest, "}")
	for choice := range strings.SplitSeq(choices, ",") {
		paths = append(paths, expand(before+choice+after)...)
	}
	return paths
}

func buildEntry(t testing.TB, path, when, content string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o777))
	switch {
	case strings.HasSuffix(path, "/"):
	case when == "->":
		must(t, os.Symlink(strings.ReplaceAll(content, "$PWD", testenv.Must(os.Getwd())), path))
	case content == "PIPE":
		must(t, unix.Mkfifo(path, 0o666))
	default:
		must(t, os.WriteFile(path, contentOf(content), 0o666))
		must(t, os.Chtimes(path, time.Time{}, time.Unix(1e9+int64(testenv.Must(strconv.Atoi(when))), 0)))
	}
}

// A searchCase is a tree, and what a search of its folder r must give.
type searchCase struct {
	name, tree, pattern string
	by                  ckpt.Order
	verify              bool
	want                string // the path, or "none", "broken" or "unknown"
	picks               string // for "unknown": what the pattern in the message finds
	skipped             string // "PATH:STATE ..."
	warns               string // the parts of the one warning, separated by "|"
}

func answerOf(r ckpt.Result, err error) string {
	answer := r.Last.Path
	for word, kind := range map[string]error{"none": ckpt.ErrNone, "broken": ckpt.ErrBroken, "unknown": ckpt.ErrUnknownLayout} {
		if errors.Is(err, kind) {
			answer += word
		}
	}
	return answer
}

func runCases(t *testing.T, cases []searchCase) {
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			build(t, c.tree)
			o := ckpt.Options{Patterns: strings.Fields(c.pattern), By: c.by, Verify: c.verify}
			r, err := ckpt.Find("r", o)
			if got := answerOf(r, err); got != c.want {
				t.Errorf("got %q, %v; want %q", got, err, c.want)
			}
			var skipped []string
			said := fmt.Sprint(err, r.Warnings)
			for _, k := range r.Checkpoints {
				said += k.Reason
				if k.State != ckpt.Complete {
					skipped = append(skipped, k.Path+":"+string(k.State))
				}
			}
			if got := strings.Join(skipped, " "); got != c.skipped {
				t.Errorf("skipped %q; want %q\n%s", got, c.skipped, said)
			}
			if strings.Contains(said, "remove") || strings.Contains(said, "delete") {
				t.Errorf("it advises deleting: %s", said)
			}
			for part := range strings.SplitSeq(c.warns, "|") {
				if len(r.Warnings) != min(1, len(part)) || !strings.Contains(strings.Join(r.Warnings, ""), part) {
					t.Errorf("got the warnings %q; want %q", r.Warnings, c.warns)
				}
			}
			if all, _ := ckpt.List("r", o); all.Last != r.Last {
				t.Errorf("List chose %+v, and Find %+v", all.Last, r.Last)
			}
			if c.picks != "" {
				advice := regexp.MustCompile(`--pattern '([^']*)'`).FindStringSubmatch(said)
				if advice == nil {
					t.Fatalf("no pattern is offered: %s", said)
				}
				if got := answerOf(ckpt.Find("r", ckpt.Options{Patterns: advice[1:]})); got != c.picks {
					t.Errorf("%s picks %q; want %q", advice[0], got, c.picks)
				}
			}
		})
	}
}
