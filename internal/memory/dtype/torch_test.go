package dtype

import (
	"bytes"
	"encoding/json"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

// roundingCases returns float32s on and beside every value and every midpoint of
// every narrow type, and some at random.
func roundingCases() []uint32 {
	var cases []uint32
	for top := range uint32(1 << 16) {
		cases = append(cases, top<<16, top<<16+1, top<<16+0x7fff, top<<16+0x8000, top<<16+0x8001, top<<16+0xffff)
	}
	for code := range uint32(0x7c00) {
		mid := math.Float32bits((math.Float32frombits(half.widen(code)) + min(65536, math.Float32frombits(half.widen(code+1)))) / 2)
		cases = append(cases, mid-1, mid, mid+1, mid|signBit)
	}
	random := rand.New(rand.NewPCG(3, 4))
	for range 1 << 14 {
		cases = append(cases, random.Uint32())
	}
	return cases
}

func TestAgreesWithPyTorch(t *testing.T) {
	python, dir := testenv.Python(t), t.TempDir()
	singles := roundingCases()
	var doubles []uint64 // beside a float32, where rounding once and rounding twice differ
	for i := 0; i < len(singles); i += 7 {
		doubles = append(doubles, math.Float64bits(float64(math.Float32frombits(singles[i])))+uint64(i%3)-1)
	}
	inputs := map[DType][]byte{Float32: encode(t, singles), Float64: encode(t, doubles)}
	for _, d := range narrowFloats {
		inputs[d] = everyCode(d)
	}
	args := []string{"testdata/convert.py", dir}
	for d, data := range inputs {
		args = append(args, d.String())
		if err := os.WriteFile(filepath.Join(dir, d.String()+".in"), data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), python, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, &stderr)
	}

	var sizes map[string]int64
	if err := json.Unmarshal(out, &sizes); err != nil {
		t.Fatal(err)
	}
	for _, d := range All() {
		if sizes[d.String()] != d.Size() {
			t.Errorf("%v has %d bytes; PyTorch says %d", d, d.Size(), sizes[d.String()])
		}
	}
	for from, src := range inputs {
		for to := range inputs {
			want, err := os.ReadFile(filepath.Join(dir, from.String()+"."+to.String()))
			if err != nil {
				t.Fatal(err)
			}
			compare(t, src, from, to, want)
		}
	}
}

// compare requires the same bits, except that one NaN is as good as another.
func compare(t *testing.T, src []byte, from, to DType, want []byte) {
	t.Helper()
	got := convert(t, src, from, to)
	if len(got) != len(want) {
		t.Fatalf("%v to %v: %d bytes; PyTorch wrote %d", from, to, len(got), len(want))
	}
	if bytes.Equal(got, want) {
		return
	}
	in, ours, theirs := asFloat64s(t, src, from), asFloat64s(t, got, to), asFloat64s(t, want, to)
	for i := range in {
		// PyTorch's later releases saturate this one type where 2.10 gives NaN.
		saturated := to == Float8E4M3FN && math.Abs(in[i]) > 464 && math.Abs(theirs[i]) == 448 && math.IsNaN(ours[i])
		if !same(ours[i], theirs[i]) && !saturated {
			t.Errorf("%v %x as %v is %x; PyTorch gives %x", from, in[i], to, ours[i], theirs[i])
			return
		}
	}
}
