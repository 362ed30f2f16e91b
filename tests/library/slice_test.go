package library

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/testenv"
)

// sliceOf is Narrow, element by element.
func sliceOf(values []int32, shape []int, dim, from, to int) (part []int32) {
	inner := 1
	for _, n := range shape[dim+1:] {
		inner *= n
	}
	for i, v := range values {
		if index := i / inner % shape[dim]; from <= index && index < to {
			part = append(part, v)
		}
	}
	return part
}

func wantValues(t *testing.T, x *berth.Tensor, want []int32) {
	t.Helper()
	if got := testenv.Must(berth.Values[int32](x)); !slices.Equal(got, want) {
		t.Fatalf("%v holds %v; want %v", x, got, want)
	}
}

// checkSlices cuts random tensors in three and joins them again, across random devices.
func checkSlices(t *testing.T, handles []*berth.Handle) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		var scopes []*berth.Scope
		anywhere := func() *berth.Scope {
			scopes = append(scopes, berth.NewScope(handles[random.IntN(len(handles))]))
			return scopes[len(scopes)-1]
		}
		shape, count := make([]int, 1+random.IntN(5)), 1
		for i := range shape {
			shape[i] = min(random.IntN(20), 1+random.IntN(4))
			count *= shape[i]
		}
		dim, values := random.IntN(len(shape)), counting(count)
		whole := testenv.Must(berth.FromSlice(anywhere(), values, shape...))
		refilled := testenv.Must(berth.Zeros(anywhere(), berth.Int32, shape...))
		cuts := []int{0, random.IntN(shape[dim] + 1), random.IntN(shape[dim] + 1), shape[dim]}
		slices.Sort(cuts)
		var parts []*berth.Tensor
		for i := range 3 {
			part := testenv.Must(whole.Narrow(anywhere(), dim, cuts[i], cuts[i+1]))
			wantValues(t, part, sliceOf(values, shape, dim, cuts[i], cuts[i+1]))
			is(t, refilled.SetSlice(dim-len(shape), cuts[i], part), nil)
			parts = append(parts, part)
		}
		wantValues(t, refilled, values)
		wantValues(t, testenv.Must(berth.Concat(anywhere(), dim, parts...)), values)
		for _, s := range scopes {
			is(t, s.Close(), nil)
		}
	}
}

func TestSlicesAgreeWithIndexing(t *testing.T) { checkSlices(t, newFixture(t).handles()) }

func TestSlicesOnTheCUDABackEnd(t *testing.T) {
	if !testenv.InChild(t, "LD_LIBRARY_PATH="+testenv.CUDASim(t), "CUDASIM_DEVICES=1GiB,1GiB", "CUDASIM_STATE="+t.TempDir(), "CUDA_VISIBLE_DEVICES=0,1") {
		return
	}
	m := testenv.Must(berth.New(berth.Config{LedgerDir: t.TempDir()}))
	defer m.Close()
	checkSlices(t, []*berth.Handle{testenv.Must(m.Handle(berth.CPU())), testenv.Must(m.Handle(berth.CUDA(0))), testenv.Must(m.Handle(berth.CUDA(1)))})
}

// A plainDevice has none of the optional capabilities.
type plainDevice struct{ driver.Device }

func (d plainDevice) Open() (driver.Context, error) {
	ctx, err := d.Device.Open()
	return struct{ driver.Context }{ctx}, err
}

func TestSlicesWithoutStridedCopies(t *testing.T) {
	m := testenv.Must(berth.New(berth.Config{LedgerDir: t.TempDir(), Platform: platform.Of(plainDevice{virtual.New(0, 64<<20)})}))
	defer m.Close()
	checkSlices(t, []*berth.Handle{testenv.Must(m.Handle(berth.CPU())), testenv.Must(m.Handle(berth.CUDA(0)))})
}

func TestATokenGoesIntoACacheInOneDriverCall(t *testing.T) {
	f := newFixture(t)
	cache := testenv.Must(berth.Zeros(f.gpu0, berth.Float16, 1, 32, 128, 64))
	for _, h := range []*berth.Handle{f.gpu0, f.cpu} {
		token := testenv.Must(berth.Zeros(h, berth.Float16, 1, 32, 1, 64))
		before := f.gpu[0].Calls()
		is(t, cache.SetSlice(2, 7, token), nil)
		if n := f.gpu[0].Calls() - before; n != 1 {
			t.Errorf("a token from %s took %d calls", h.Device(), n)
		}
	}
}

func TestSetSliceFromItself(t *testing.T) {
	for _, h := range newFixture(t).handles() {
		x := testenv.Must(berth.FromSlice(h, counting(9), 3, 3))
		firstRow := testenv.Must(testenv.Must(x.Rows(0, 1)).Reshape(3, 1))
		is(t, x.SetSlice(1, 2, firstRow), nil)
		wantValues(t, x, []int32{0, 1, 0, 3, 4, 1, 6, 7, 2})
	}
}

func TestBadSlices(t *testing.T) {
	h := newFixture(t).cpu
	x, column := testenv.Must(berth.Zeros(h, berth.Int32, 2, 3)), testenv.Must(berth.Zeros(h, berth.Int32, 2, 1))
	scalar := testenv.Must(berth.Scalar(h, int32(1)))
	for _, err := range []error{
		second(x.Narrow(h, 2, 0, 1)), second(x.Narrow(h, -3, 0, 1)), second(x.Narrow(h, 1, 2, 4)), second(x.Narrow(h, 1, 2, 1)),
		second(x.Narrow(h, 1, -1, 1)), second(scalar.Narrow(h, 0, 0, 0)), x.SetSlice(1, 3, column), x.SetSlice(1, -1, column),
		x.SetSlice(1, math.MaxInt, column), x.SetSlice(0, 0, column), x.SetSlice(1, 0, scalar), second(berth.Concat(h, 0, x, column)),
	} {
		is(t, err, berth.ErrShape)
	}
	is(t, second(berth.Concat(h, 0)), berth.ErrNoTensors)
	is(t, second(berth.Concat(h, 0, x, nil)), berth.ErrFreed)
	is(t, second(berth.Concat(h, 0, nil, x)), berth.ErrFreed)
	is(t, x.SetSlice(1, 0, testenv.Must(berth.Zeros(h, berth.Float32, 2, 1))), berth.ErrDType)
}

func TestConvertAndWiden(t *testing.T) {
	f := newFixture(t)
	want := make([]float32, 700_001) // several pieces
	for i := range want {
		want[i] = float32(i%251) / 4
	}
	want[1] = float32(math.Inf(-1))
	for _, half := range []berth.DType{berth.Float16, berth.BFloat16} {
		x := testenv.Must(testenv.Must(berth.FromSlice(f.cpu, want)).Convert(f.gpu0, half))
		if x.DType() != half || x.Device() != berth.CUDA(0) || !slices.Equal(testenv.Must(berth.Values[float32](x)), want) {
			t.Errorf("%v does not hold the values", x)
		}
		is(t, second(x.Convert(f.cpu, berth.Int32)), berth.ErrDType)
		is(t, second(berth.Values[uint16](x)), berth.ErrDType)
	}
	before := f.gpu1.Stats().Live
	is(t, second(testenv.Must(berth.Scalar(f.cpu, float32(70000))).Convert(f.gpu1, berth.Float16)), berth.ErrDType)
	is(t, second(testenv.Must(berth.Scalar(f.cpu, int64(300))).Convert(f.gpu1, berth.Uint8)), berth.ErrDType)
	is(t, second(berth.Values[float32](testenv.Must(berth.Scalar(f.cpu, 0.1)))), berth.ErrDType)
	wantLive(t, f.gpu1, before)
}

func TestShapesOfFromSlice(t *testing.T) {
	h := newFixture(t).cpu
	scalar := testenv.Must(berth.Scalar(h, int32(7)))
	for want, x := range map[string]*berth.Tensor{
		"int32[] on cpu":    testenv.Must(berth.FromSlice(h, []int32{7}, scalar.Shape()...)),
		"int32[1] on cpu":   testenv.Must(berth.FromSlice(h, []int32{7})),
		"int32[2,3] on cpu": testenv.Must(berth.FromSlice(h, counting(6), -1, 3)),
		"int32[0,3] on cpu": testenv.Must(berth.FromSlice(h, counting(0), -1, 3)),
	} {
		if x.String() != want {
			t.Errorf("got %v; want %s", x, want)
		}
	}
	for _, shape := range [][]int{{-1, 4}, {-1, -1}, {0, -1}, {-2, 3}} {
		is(t, second(berth.FromSlice(h, counting(6), shape...)), berth.ErrShape)
	}
}
