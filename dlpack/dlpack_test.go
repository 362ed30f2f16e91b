//go:build !berth_static

package dlpack

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/driver/dl"
	"github.com/berth/berth/internal/testenv"
)

func TestAgainstHeader(t *testing.T) {
	include := filepath.Join(testenv.Peers(t), "include")
	_, err := exec.LookPath("cc")
	testenv.Need(t, err == nil, "no C compiler")
	var m managedTensor
	source := "#include <stdint.h>\n#include <ATen/dlpack.h>\n#define AT(f) offsetof(struct DLManagedTensorVersioned, f)\n"
	for c, want := range map[string]uintptr{
		"DLPACK_MAJOR_VERSION": majorVersion, "(DLPACK_MINOR_VERSION >= 3) * 3": minorVersion, "DLPACK_FLAG_BITMASK_READ_ONLY": flagReadOnly,
		"kDLCPU": deviceCPU, "kDLCUDA": deviceCUDA, "kDLCUDAHost": deviceCUDAHost, "kDLCUDAManaged": deviceCUDAManaged,
		"kDLInt": codeInt, "kDLUInt": codeUInt, "kDLFloat": codeFloat, "kDLBfloat": codeBfloat, "kDLComplex": codeComplex, "kDLBool": codeBool,
		"kDLFloat8_e4m3fn": codeFloat8E4M3FN, "kDLFloat8_e4m3fnuz": codeFloat8E4M3FNUZ, "kDLFloat8_e5m2": codeFloat8E5M2,
		"kDLFloat8_e5m2fnuz": codeFloat8E5M2FNUZ, "kDLFloat8_e8m0fnu": codeFloat8E8M0FNU, "kDLFloat4_e2m1fn": codeFloat4E2M1FN,

		"sizeof(struct DLManagedTensorVersioned)": unsafe.Sizeof(m),
		"AT(version.major)":                       unsafe.Offsetof(m.major),
		"AT(version.minor)":                       unsafe.Offsetof(m.minor),
		"AT(manager_ctx)":                         unsafe.Offsetof(m.context),
		"AT(deleter)":                             unsafe.Offsetof(m.deleter),
		"AT(flags)":                               unsafe.Offsetof(m.flags),
		"AT(dl_tensor.data)":                      unsafe.Offsetof(m.data),
		"AT(dl_tensor.device.device_type)":        unsafe.Offsetof(m.deviceType),
		"AT(dl_tensor.device.device_id)":          unsafe.Offsetof(m.deviceID),
		"AT(dl_tensor.ndim)":                      unsafe.Offsetof(m.ndim),
		"AT(dl_tensor.dtype)":                     unsafe.Offsetof(m.dtype),
		"AT(dl_tensor.shape)":                     unsafe.Offsetof(m.shape),
		"AT(dl_tensor.strides)":                   unsafe.Offsetof(m.strides),
		"AT(dl_tensor.byte_offset)":               unsafe.Offsetof(m.byteOffset),
		"offsetof(DLDataType, bits)":              unsafe.Offsetof(m.dtype.bits),
		"offsetof(DLDataType, lanes)":             unsafe.Offsetof(m.dtype.lanes),
	} {
		source += fmt.Sprintf("_Static_assert(%s == %d, %q);\n", c, want, c)
	}
	cc := exec.Command("cc", "-std=c11", "-fsyntax-only", "-I", include, "-x", "c", "-")
	cc.Stdin = strings.NewReader(source)
	if out, err := cc.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

func TestRoundTripSharesMemory(t *testing.T) {
	m := berthtest.New(t, berth.GiB, berth.GiB).Manager()
	for _, d := range []berth.Device{berth.CPU(), berth.CUDA(1)} {
		h := testenv.Must(m.Handle(d))
		whole := testenv.Must(berth.FromSlice(h, []int32{1, 2, 3, 4, 5, 6}, 3, 2))
		rows := testenv.Must(whole.Rows(1, 3))
		back := testenv.Must(Import(m, testenv.Must(Export(rows))))
		if _, err := rows.ReadFrom(strings.NewReader("\x09\x00\x00\x00\x08\x00\x00\x00\x07\x00\x00\x00\x06\x00\x00\x00")); err != nil {
			t.Fatal(err)
		}
		if err := berth.Free(whole, rows); err != nil {
			t.Fatal(err)
		}
		if got := testenv.Must(berth.Values[int32](back)); back.Device() != d || !slices.Equal(got, []int32{9, 8, 7, 6}) || !slices.Equal(back.Shape(), []int{2, 2}) {
			t.Errorf("got %v %v on %v", got, back.Shape(), back.Device())
		}
		if h.Stats().Live == 0 {
			t.Error("the memory was freed before the deleter ran")
		}
		if err := back.Free(); err != nil || h.Stats().Live != 0 {
			t.Errorf("after the last free: %v, %v live", err, h.Stats().Live)
		}
	}
}

func TestDeleterFreesOnce(t *testing.T) {
	h := testenv.Must(berthtest.New(t).Manager().Handle(berth.CPU()))
	x := testenv.Must(h.Empty(berth.Float32, 8))
	first, second := testenv.Must(Export(x)), testenv.Must(Export(x))
	if err := x.Free(); err != nil {
		t.Fatal(err)
	}
	if _, err := Export(x); !errors.Is(err, berth.ErrFreed) {
		t.Errorf("exporting a freed tensor gave %v", err)
	}
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() { deleter().Call(uintptr(first)) })
	}
	wg.Wait()
	if h.Stats().Live == 0 {
		t.Error("repeating one export's deleter freed the other's memory")
	}
	deleter().Call(uintptr(second))
	if live := h.Stats().Live; live != 0 {
		t.Errorf("%v live after both deleters", live)
	}
}

var (
	deleted      atomic.Int32
	countDeleted = dl.Callback(func(uintptr) { deleted.Add(1) })
	foreignData  [8]float32
)

func foreign() *managedTensor {
	deleted.Store(0)
	return &managedTensor{
		major: 1, deleter: uintptr(countDeleted), data: uintptr(unsafe.Pointer(&foreignData)), byteOffset: 8,
		deviceType: deviceCPU, ndim: 3, dtype: dataType{codeFloat, 32, 1},
		shape: &(&[3]int64{2, 1, 3})[0], strides: &(&[3]int64{3, 99, 1})[0],
	}
}

func TestImportDeletesAfterTheLastUse(t *testing.T) {
	m := berthtest.New(t).Manager()
	foreignData = [8]float32{0, 1, 2, 3, 4, 5, 6, 7}
	managed := unsafe.Pointer(foreign())
	x := testenv.Must(Import(m, managed))
	if _, err := Import(m, managed); err == nil {
		t.Error("a second import, which would delete twice, succeeded")
	}
	row := testenv.Must(x.Rows(1, 2))
	if got := testenv.Must(berth.Values[float32](row)); !slices.Equal(got, []float32{5, 6, 7}) {
		t.Errorf("got %v", got)
	}
	buffer := testenv.Must(row.Borrow())
	if err := berth.Free(x, row); err != nil || deleted.Load() != 0 {
		t.Fatalf("with a borrow left: %v, %d deletions", err, deleted.Load())
	}
	if err := buffer.Release(); err != nil || !errors.Is(x.Free(), berth.ErrFreed) || deleted.Load() != 1 {
		t.Fatalf("after the borrow: %v, %d deletions", err, deleted.Load())
	}
}

func TestImportRefuses(t *testing.T) {
	m := berthtest.New(t).Manager()
	for want, spoil := range map[string]func(*managedTensor){
		"older DLManagedTensor": func(mt *managedTensor) { mt.major = 0x7f00 },
		"read-only":             func(mt *managedTensor) { mt.flags = flagReadOnly },
		"4 lanes":               func(mt *managedTensor) { mt.dtype.lanes = 4 },
		"0 bits":                func(mt *managedTensor) { mt.dtype = dataType{} },
		"rank is -1":            func(mt *managedTensor) { mt.ndim = -1 },
		"come with a shape":     func(mt *managedTensor) { mt.shape = nil },
		"contiguous":            func(mt *managedTensor) { *mt.strides = 1 },
		"-2":                    func(mt *managedTensor) { *mt.shape = -2 },
		"4611686018427387904":   func(mt *managedTensor) { *mt.shape = 1 << 62 },
		"is null":               func(mt *managedTensor) { mt.data = 0 },
		"not aligned":           func(mt *managedTensor) { mt.byteOffset = 2 },
		"device type 10":        func(mt *managedTensor) { mt.deviceType = 10 },
		"no cuda device":        func(mt *managedTensor) { mt.deviceType, mt.deviceID = deviceCUDA, 3 },
	} {
		mt := foreign()
		spoil(mt)
		if _, err := Import(m, unsafe.Pointer(mt)); err == nil || !strings.Contains(err.Error(), want) || deleted.Load() != 0 {
			t.Errorf("got %v after %d deletions, want %q", err, deleted.Load(), want)
		}
	}
	if _, err := Import(m, nil); err == nil {
		t.Error("imported nil")
	}
	if _, err := Export(nil); err == nil {
		t.Error("exported nil")
	}
}
