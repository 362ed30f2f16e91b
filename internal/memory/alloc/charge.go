package alloc

// Charge counts n bytes that someone else holds on the device as live and reserved, and
// gives cached memory back to keep within the limit. It cannot refuse, and reports whether
// the pool is now past its limit. A negative n takes an earlier charge back. After Close it
// only keeps the count.
func (p *Pool) Charge(n int64) (over bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		p.stats.Reserved += n
		return false, nil
	}
	defer p.refresh()
	err = p.shrink(max(0, p.limit()-n))
	p.stats.Live += n
	p.stats.PeakLive = max(p.stats.PeakLive, p.stats.Live)
	p.addReserved(n)
	p.report(p.stats.Reserved)
	return n > 0 && p.stats.Reserved > p.limit(), err
}
