package cuda

import (
	"errors"
	"runtime"
	"unsafe"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/text/errtext"
)

var errStrideTooLong = errtext.Newf(errors.ErrUnsupported, "the stride is longer than the driver copies in one call")

func onDevice(a driver.Addr, pitch int64) copyEnd {
	return copyEnd{memoryType: memoryTypeDevice, device: uintptr(a), pitch: pitch}
}

// onHost describes a slice to the driver, and pins it so that C may be told its address.
func onHost(b []byte, pitch int64, pinner *runtime.Pinner) copyEnd {
	first := unsafe.SliceData(b)
	pinner.Pin(first)
	return copyEnd{memoryType: memoryTypeHost, host: unsafe.Pointer(first), pitch: pitch}
}

func (c *gpuContext) CopyStrided(dst, src driver.Addr, s driver.Strides) error {
	return c.copyRuns(onDevice(dst, s.Dst), onDevice(src, s.Src), s)
}

func (c *gpuContext) WriteStrided(dst driver.Addr, src []byte, s driver.Strides) error {
	if err := s.Check(len(src), s.Src); err != nil {
		return c.dev.wrap(err)
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	return c.copyRuns(onDevice(dst, s.Dst), onHost(src, s.Src, &pinner), s)
}

func (c *gpuContext) ReadStrided(dst []byte, src driver.Addr, s driver.Strides) error {
	if err := s.Check(len(dst), s.Dst); err != nil {
		return c.dev.wrap(err)
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	return c.copyRuns(onHost(dst, s.Dst, &pinner), onDevice(src, s.Src), s)
}

// copyRuns makes the unaligned call, since the plain one may refuse any pitch that the
// driver did not choose itself.
func (c *gpuContext) copyRuns(dst, src copyEnd, s driver.Strides) error {
	if max(s.Dst, s.Src) > c.maxPitch {
		return errStrideTooLong
	}
	request := memcpy2D{src: src, dst: dst, width: s.Width, height: s.Count}
	return c.complete(s.Width*s.Count, func() error {
		return c.lib.call("cuMemcpy2DUnaligned_v2", uintptr(unsafe.Pointer(&request)))
	})
}
