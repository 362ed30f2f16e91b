// Package metal is the back end for a Mac's GPU, through the Objective-C runtime.
//
// Each allocation is host memory from package host with a shared-storage
// MTLBuffer wrapped round it. So the CPU addresses it directly, and a slice kept
// after it is freed cannot fault. A buffer's range is fixed, so there is no
// [driver.Mapper].
package metal

import (
	"bytes"
	"errors"
	"fmt"
	"runtime"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/host"
)

const (
	storageModeShared = 0 // MTLResourceStorageModeShared, with the default cache mode
	statusCompleted   = 4 // MTLCommandBufferStatusCompleted
)

// Devices returns the system's default GPU once it has passed a self-test, or the
// reason why there is none. Call it once: the device is kept for good.
func Devices() ([]driver.Device, error) {
	if runtime.GOOS != "darwin" {
		return nil, driver.Absent("Metal exists only on macOS")
	}
	o, err := loadObjC()
	if err != nil {
		return nil, err
	}
	return discover(o, host.Shared())
}

type device struct {
	objc      *objc
	id        object // an MTLDevice
	host      driver.Device
	info      driver.Info
	maxBuffer int64
}

func discover(o *objc, hostDevice driver.Device) ([]driver.Device, error) {
	d := &device{objc: o, host: hostDevice}
	o.pooled(func() {
		// The default can be nil over SSH, and the list empty in a sandbox.
		d.id = object(o.createDefaultDevice.Call())
		if d.id == 0 {
			all := object(o.copyAllDevices.Call())
			d.id = o.get(o.get(all, "firstObject"), "retain")
			o.release(all)
		}
		d.maxBuffer = int64(o.send(d.id, "maxBufferLength"))
		d.info = driver.Info{
			Kind:    driver.MPS,
			Name:    o.text(o.get(d.id, "name")),
			UUID:    fmt.Sprintf("METAL-%x", o.send(d.id, "registryID")),
			Unified: true, // on a card with memory of its own too, since the buffers are the host's
		}
	})
	if d.id == 0 {
		return nil, driver.Absent("Metal offers this process no GPU, as happens in virtual machines and sandboxes")
	}
	if err := d.selfTest(); err != nil {
		o.pooled(func() { o.release(d.id) })
		return nil, fmt.Errorf("the Metal device %s failed its self-test: %w", d.info.Name, err)
	}
	return []driver.Device{d}, nil
}

func (d *device) Info() driver.Info { return d.info }

// workingSet returns how much Metal advises using, and how much of that this
// process has left. Its allocations may exceed the advice.
func (d *device) workingSet() (total, left int64) {
	d.objc.pooled(func() {
		total = int64(d.objc.send(d.id, "recommendedMaxWorkingSetSize"))
		left = max(0, total-int64(d.objc.send(d.id, "currentAllocatedSize")))
	})
	return total, left
}

// Memory takes other processes into account through the host's free memory,
// since Metal counts only this one.
func (d *device) Memory() (total, free int64, err error) {
	total, free = d.workingSet()
	if _, hostFree, err := d.host.Memory(); err == nil {
		free = min(free, hostFree)
	}
	return total, free, nil
}

// selfTest has the GPU copy what the CPU wrote, and the CPU read the copy.
func (d *device) selfTest() (err error) {
	const n = 4096
	c, err := d.open()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	a, err := c.Alloc(2 * n)
	if err != nil {
		return err
	}
	mem := c.Bytes(a, 2*n)
	for i := range n {
		mem[i] = byte(i%251 + 1)
		mem[n+i] = 0
	}
	o := d.objc
	buffer := uintptr(c.buffers[a].id)
	o.pooled(func() {
		if o.send(object(buffer), "contents") != uintptr(a) {
			err = errors.New("a buffer does not share the memory that it wraps")
			return
		}
		queue := o.get(d.id, "newCommandQueue")
		defer o.release(queue)
		commands := o.get(queue, "commandBuffer")
		blit := o.get(commands, "blitCommandEncoder")
		if blit == 0 {
			err = errors.New("it gives no command queue")
			return
		}
		o.send(blit, "copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:", buffer, 0, buffer, n, n)
		o.send(blit, "endEncoding")
		o.send(commands, "commit")
		o.send(commands, "waitUntilCompleted")
		if status := o.send(commands, "status"); status != statusCompleted {
			err = fmt.Errorf("a copy ended with status %d: %s", status, o.text(o.get(o.get(commands, "error"), "localizedDescription")))
		}
	})
	if err == nil && !bytes.Equal(mem[:n], mem[n:]) {
		return errors.New("a copy on the GPU gave wrong bytes")
	}
	return err
}
