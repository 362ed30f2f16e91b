package transfer

import (
	"errors"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/mapped"
)

// CopyStrided copies the runs that s describes. Each span starts at its first run and ends
// with its last, and the two may overlap. It takes one driver call where the driver can.
func CopyStrided(dst, src Span, s driver.Strides) error {
	isContiguous := s.Count <= 1 || (s.Dst == s.Width && s.Src == s.Width)
	if isContiguous || s.Width == 0 {
		return Copy(dst.Slice(0, s.Width*s.Count), src.Slice(0, s.Width*s.Count))
	}
	from, srcOnHost := src.Bytes()
	to, dstOnHost := dst.Bytes()
	sameMemory := dst.Port == src.Port || (srcOnHost && dstOnHost)
	// A fault in a mapped file can be survived in Go, but not inside a driver.
	isMapped := (srcOnHost && mapped.Contains(uintptr(src.Addr))) || (dstOnHost && mapped.Contains(uintptr(dst.Addr)))
	switch {
	case sameMemory && dst.Addr < src.at(src.Len) && src.Addr < dst.at(dst.Len):
		return copyPacked(dst, src, s, s.Count)
	case srcOnHost && (dstOnHost || !isMapped):
		return writeStrided(dst, from, s)
	case dstOnHost && !isMapped:
		return readStrided(to, src, s)
	case dst.Port == src.Port:
		err := dst.Port.strided(func(c driver.StridedCopier) error { return c.CopyStrided(dst.Addr, src.Addr, s) })
		if !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
	case s.Width < chunk:
		return copyPacked(dst, src, s, chunk/s.Width)
	}
	return eachRun(s, func(to, from int64) error { return Copy(dst.Slice(to, s.Width), src.Slice(from, s.Width)) })
}

// copyPacked copies through a buffer on the host, that many runs at a time.
func copyPacked(dst, src Span, s driver.Strides, runs int64) error {
	buf := make([]byte, min(runs, s.Count)*s.Width)
	for done := int64(0); done < s.Count; done += runs {
		count := min(runs, s.Count-done)
		packed := buf[:count*s.Width]
		from := src.Slice(done*s.Src, (count-1)*s.Src+s.Width)
		if err := readStrided(packed, from, driver.Strides{Width: s.Width, Count: count, Dst: s.Width, Src: s.Src}); err != nil {
			return err
		}
		to := dst.Slice(done*s.Dst, (count-1)*s.Dst+s.Width)
		if err := writeStrided(to, packed, driver.Strides{Width: s.Width, Count: count, Dst: s.Dst, Src: s.Width}); err != nil {
			return err
		}
	}
	return nil
}

func writeStrided(dst Span, src []byte, s driver.Strides) error {
	if b, ok := dst.Bytes(); ok {
		copyRuns(b, src, s)
		return nil
	}
	err := dst.Port.strided(func(c driver.StridedCopier) error { return c.WriteStrided(dst.Addr, src, s) })
	if !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return eachRun(s, func(to, from int64) error { return dst.Slice(to, s.Width).Write(src[from : from+s.Width]) })
}

func readStrided(dst []byte, src Span, s driver.Strides) error {
	if b, ok := src.Bytes(); ok {
		copyRuns(dst, b, s)
		return nil
	}
	err := src.Port.strided(func(c driver.StridedCopier) error { return c.ReadStrided(dst, src.Addr, s) })
	if !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return eachRun(s, func(to, from int64) error { return src.Slice(from, s.Width).Read(dst[to : to+s.Width]) })
}

// strided calls fn with the context, or gives [errors.ErrUnsupported] if it cannot copy runs.
func (p *Port) strided(fn func(driver.StridedCopier) error) error {
	if c, ok := p.ctx.(driver.StridedCopier); ok {
		return fn(c)
	}
	return errors.ErrUnsupported
}

func copyRuns(dst, src []byte, s driver.Strides) {
	for i := range s.Count {
		copy(dst[i*s.Dst:][:s.Width], src[i*s.Src:])
	}
}

// eachRun calls fn with the offsets of each run in the destination and in the source.
func eachRun(s driver.Strides, fn func(to, from int64) error) error {
	for i := range s.Count {
		if err := fn(i*s.Dst, i*s.Src); err != nil {
			return err
		}
	}
	return nil
}
