// Package transfer moves bytes to, from and between devices. It holds the fallback
// for each copying capability that a driver may lack. Every call is complete when it
// returns, whether or not it fails.
package transfer

import (
	"bytes"
	"errors"
	"sync"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/mapped"
)

// chunk is the size of a staging buffer, and of any other piece held on the way.
const chunk = BufferSize

// A Port copies for one context. It is safe for concurrent use.
type Port struct {
	ctx    driver.Context
	host   driver.HostVisible // each of these may be nil
	stager driver.Stager
	copier driver.Copier
	zeroer driver.Zeroer

	mu      sync.Mutex
	idle    [][]byte // page-locked buffers
	buffers int      // how many there are, idle or not
}

// New returns the Port of ctx.
func New(ctx driver.Context) *Port {
	p := &Port{ctx: ctx}
	p.host, _ = ctx.(driver.HostVisible)
	p.stager, _ = ctx.(driver.Stager)
	p.copier, _ = ctx.(driver.Copier)
	p.zeroer, _ = ctx.(driver.Zeroer)
	return p
}

// IsHostVisible reports whether the CPU addresses the device's memory.
func (p *Port) IsHostVisible() bool { return p.host != nil }

// A Span is a range of one device's memory.
type Span struct {
	Port *Port
	Addr driver.Addr
	Len  int64
}

// Bytes returns the memory itself, if the CPU addresses it. The slice holds the
// span's contents only while the span stays allocated.
func (s Span) Bytes() (b []byte, ok bool) {
	if s.Port.host == nil {
		return nil, false
	}
	if s.Len == 0 {
		return []byte{}, true
	}
	return s.Port.host.Bytes(s.Addr, s.Len), true
}

func (s Span) at(offset int64) driver.Addr { return s.Addr + driver.Addr(offset) }

// Slice returns n bytes of the span, from an offset on.
func (s Span) Slice(offset, n int64) Span { return Span{s.Port, s.at(offset), n} }

// Write fills the span from src, which has its length.
func (s Span) Write(src []byte) error {
	if s.Len == 0 {
		return nil
	}
	return s.Port.ctx.Write(s.Addr, src)
}

// Read copies the span to dst, which has its length.
func (s Span) Read(dst []byte) error {
	if s.Len == 0 {
		return nil
	}
	return s.Port.ctx.Read(dst, s.Addr)
}

// Zero clears the span.
func (s Span) Zero() error {
	if b, ok := s.Bytes(); ok || s.Len == 0 {
		clear(b)
		return nil
	}
	if s.Port.zeroer != nil {
		return s.Port.zeroer.Zero(s.Addr, s.Len)
	}
	zeros := make([]byte, min(s.Len, chunk))
	for done := int64(0); done < s.Len; done += chunk {
		if err := s.Port.ctx.Write(s.at(done), zeros[:min(chunk, s.Len-done)]); err != nil {
			return err
		}
	}
	return nil
}

// Copy copies src to dst, which have one length and may overlap.
func Copy(dst, src Span) error {
	if src.Len == 0 || dst == src {
		return nil
	}
	if b, ok := src.Bytes(); ok {
		if dst.Port.host == nil && mapped.Contains(uintptr(src.Addr)) {
			// A fault in a mapped file can be survived in Go, but not inside a driver.
			_, err := dst.ReadFrom(bytes.NewReader(b))
			return err
		}
		return dst.Write(b)
	}
	if b, ok := dst.Bytes(); ok {
		if mapped.Contains(uintptr(dst.Addr)) {
			_, err := src.WriteTo(bytes.NewBuffer(b[:0:len(b)]))
			return err
		}
		return src.Read(b)
	}
	overlap := dst.Port == src.Port && dst.Addr < src.at(src.Len) && src.Addr < dst.at(dst.Len)
	if dst.Port.copier != nil && !overlap {
		if err := dst.Port.copier.Copy(dst.Addr, src.Port.ctx, src.Addr, src.Len); !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
	}
	return copyThroughHost(dst, src, overlap && dst.Addr > src.Addr)
}

func copyThroughHost(dst, src Span, backwards bool) error {
	buf := make([]byte, min(src.Len, chunk))
	for done := int64(0); done < src.Len; done += chunk {
		n := min(chunk, src.Len-done)
		offset := done
		if backwards {
			offset = src.Len - done - n
		}
		if err := src.Port.ctx.Read(buf[:n], src.at(offset)); err != nil {
			return err
		}
		if err := dst.Port.ctx.Write(dst.at(offset), buf[:n]); err != nil {
			return err
		}
	}
	return nil
}
