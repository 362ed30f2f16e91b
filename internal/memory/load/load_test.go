package load

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/tensorfile"
)

const tinyLlama = "../../../models/tiny-llama.safetensors"

func TestProgressAddsUpAndNothingStays(t *testing.T) {
	m := berthtest.New(t, 64*berth.MiB).Manager()
	var last berth.Size
	r, err := Run(t.Context(), m, tinyLlama, Options{Verify: true, Progress: func(done, _ berth.Size) { last = done }})
	if err != nil {
		t.Fatal(err)
	}
	if len(r.Shares) != 1 || r.Shares[0] != (Share{berth.CUDA(0), r.Tensors, r.Bytes}) || last != r.Bytes || len(m.Live()) > 0 {
		t.Errorf("got %+v after progress to %d, with %d tensors left", r.Shares, last, len(m.Live()))
	}
}

func TestVerifyFindsOneWrongBit(t *testing.T) {
	s := berth.NewScope(testenv.Must(berthtest.New(t).Manager().Handle(berth.CPU())))
	defer s.Close()
	f := testenv.Must(tensorfile.Open(tinyLlama))
	defer f.Close()
	entries, tensors := f.Entries(), testenv.Must(f.Load(t.Context(), s))
	raw := testenv.Must(tensors[entries[len(entries)-1].Name].Bitcast(berth.Uint8))
	if err := berth.Access(raw, func(b []uint8) error { b[len(b)-1] ^= 1; return nil }); err != nil {
		t.Fatal(err)
	}
	if err := verify(t.Context(), f, entries, tensors); !errors.Is(err, errDiffers) {
		t.Errorf("got %v", err)
	}
}

// A hooked context calls a function whenever it is asked whether it has ended, as a
// load does before it allocates a tensor.
type hooked struct {
	context.Context
	call func()
}

func (h hooked) Err() error {
	h.call()
	return h.Context.Err()
}

func TestGPUThatTakesLessThanPlanned(t *testing.T) {
	path := t.TempDir() + "/a.safetensors"
	layer := berth.Array{DType: berth.Uint8, Shape: []int{2 << 20}, Data: make([]byte, 2<<20)}
	if err := tensorfile.Save(path, slices.Repeat([]berth.Array{layer}, 10), nil); err != nil {
		t.Fatal(err)
	}
	machine := berthtest.New(t, 16*berth.MiB, 16*berth.MiB)
	// A neighbour takes most of the second GPU once the plan is made.
	arrive := sync.OnceFunc(func() { machine.Occupy(berth.CUDA(1), 12*berth.MiB) })
	r, err := Run(hooked{t.Context(), arrive}, machine.Manager(), path, Options{Verify: true})
	if err != nil || r.Plan["0"] != berth.CUDA(0) || r.Plan["9"] != berth.CPU() {
		t.Errorf("got %v, %v", r, err)
	}
}

func TestClaim(t *testing.T) {
	// Twelve layers of 1 GiB, in a file that is all header and hole.
	var layers []string
	for i := range 12 {
		layers = append(layers, fmt.Sprintf(`"layers.%d":{"dtype":"F32","shape":[%d],"data_offsets":[%d,%d]}`, i, 1<<28, i<<30, (i+1)<<30))
	}
	header := "{" + strings.Join(layers, ",") + "}"
	path := t.TempDir() + "/a.safetensors"
	err := os.WriteFile(path, append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), 0o600)
	if err = errors.Join(err, os.Truncate(path, int64(8+len(header)+12<<30))); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		gpus  []berth.Size
		dtype berth.DType
		fits  bool
		want  string
	}{
		{[]berth.Size{24 * berth.GiB}, 0, true, "--mem 13.25GiB"},
		{[]berth.Size{8 * berth.GiB}, berth.BFloat16, true, "--mem 7.25GiB"},
		{[]berth.Size{11 * berth.GiB, 11 * berth.GiB}, 0, true, "--gpus 2 --mem 7.25GiB"},
		{[]berth.Size{8 * berth.GiB}, 0, false, "--mem 13.25GiB"},
	} {
		o := Options{DryRun: true, File: tensorfile.Options{DType: c.dtype}}
		for i := range c.gpus {
			o.Devices = append(o.Devices, berth.CUDA(i))
		}
		r, err := Run(t.Context(), berthtest.New(t, c.gpus...).Manager(), path, o)
		if r == nil || (err == nil) != c.fits || (r.Plan != nil) != c.fits || r.Claim.Flags() != c.want {
			t.Errorf("%+v: got %+v, %v", c, r, err)
		}
	}
}
