package transfer

const (
	// BufferSize is the size of a page-locked buffer.
	BufferSize = 2 << 20

	// MaxBuffers bounds a device's page-locked memory, which the whole machine pays for.
	MaxBuffers = 16
)

// TakeBuffer returns a page-locked buffer, or nil if the device has none to spare. It
// never waits for one, since a holder may be waiting for the caller, through a pipe.
func (p *Port) TakeBuffer() []byte {
	if p.stager == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		buf := p.idle[last]
		p.idle = p.idle[:last]
		return buf
	}
	if p.buffers == MaxBuffers {
		return nil
	}
	buf, err := p.stager.Staging(BufferSize)
	if err != nil {
		return nil // page-locked memory only makes a copy faster
	}
	p.buffers++
	return buf
}

// ReturnBuffer gives back what TakeBuffer returned.
func (p *Port) ReturnBuffer(buf []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, buf)
}

// WriteFromBuffer is [Span.Write] for a part of a buffer that the span's own port
// gave out. The device reads it in place.
func (s Span) WriteFromBuffer(src []byte) error {
	event, err := s.Port.stager.StartWrite(s.Addr, src)
	if err != nil {
		return err
	}
	return Finish(s.Port.ctx, event)
}
