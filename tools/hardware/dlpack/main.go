//go:build !berth_static

// Dlpack shares tensors with PyTorch in both directions, for the hardware kit:
//
//	dlpack LIBPYTHON SCRIPT DEVICE
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"runtime"
	"slices"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/berth/berth"
	"github.com/berth/berth/dlpack"
)

// slot is where Python stores the address of its tensor. A variable of the package never moves.
var slot unsafe.Pointer

func main() {
	log.SetFlags(0)
	if len(os.Args) != 4 {
		log.Fatal("usage: dlpack LIBPYTHON SCRIPT DEVICE")
	}
	runtime.LockOSThread() // Python's lock belongs to the thread
	python, err := startPython(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	script, err := os.ReadFile(os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	if err := python(string(script)); err != nil {
		log.Fatal(err)
	}
	if err := share(python, os.Args[3]); err != nil {
		log.Fatal(err)
	}
}

// startPython returns a function that runs code in an interpreter inside this process.
func startPython(library string) (func(code string) error, error) {
	lib, err := purego.Dlopen(library, purego.RTLD_NOW|purego.RTLD_GLOBAL)
	if err != nil {
		return nil, err
	}
	var initialize func(signals int32)
	var run func(code string) int32
	purego.RegisterLibFunc(&initialize, lib, "Py_InitializeEx")
	purego.RegisterLibFunc(&run, lib, "PyRun_SimpleString")
	initialize(0)
	return func(code string) error {
		if run(code) != 0 {
			return errors.New("the Python code failed")
		}
		return nil
	}, nil
}

func share(python func(string) error, name string) error {
	m := berth.Default()
	device, err := m.Ensure(name)
	if err != nil {
		return err
	}
	h, err := m.Handle(device)
	if err != nil {
		return err
	}
	ours, err := berth.FromSlice(h, []float32{1, 2, 3}, 3)
	if err != nil {
		return err
	}
	lent, err := dlpack.Export(ours)
	if err != nil {
		return err
	}
	call := fmt.Sprintf("double_and_answer(%d, %q, %d)", uintptr(lent), device.String(), uintptr(unsafe.Pointer(&slot)))
	if err := python(call); err != nil {
		return err
	}
	theirs, err := dlpack.Import(m, slot)
	if err != nil {
		return err
	}
	return errors.Join(expect(ours, 2, 4, 6), expect(theirs, 3, 5, 7), ours.Free(), theirs.Free())
}

func expect(t *berth.Tensor, want ...float32) error {
	got, err := berth.Values[float32](t)
	if err == nil && !slices.Equal(got, want) {
		return fmt.Errorf("a shared tensor holds %v and should hold %v", got, want)
	}
	return err
}
