package drivertest

import (
	"errors"
	"sync"

	"github.com/berth/berth/internal/driver"
)

const mib = 1 << 20

func checkDescription(s *session) {
	info := s.dev.Info()
	require(info.Kind != "" && info.Name != "" && info.UUID != "" && info.Index >= 0, "the description is incomplete: %+v", info)
	require(info == s.dev.Info(), "the description changed")
	require(s.peer == nil || s.peer.Info().UUID != info.UUID, "two devices have the UUID %s", info.UUID)
	total, free, err := s.dev.Memory()
	do(err)
	require(total > 0 && 0 <= free && free <= total, "it reports %d bytes free of %d", free, total)
}

func checkRoundTrip(s *session) {
	for i, n := range []int64{1, 511, 4096, 64<<10 + 1, 3*mib + 5} {
		want := pattern(i, n)
		given := pattern(i, n)
		a := filled(s.ctx, given)
		clear(given) // Write must have finished with it
		require(a%256 == 0, "a block of %d bytes at %#x is not aligned to 256", n, a)
		expect(s.ctx, a, want, "a write")

		at := n / 3
		copy(want[at:], pattern(100+i, n/2))
		do(s.ctx.Write(a+driver.Addr(at), want[at:at+n/2]))
		do(s.ctx.Write(a, nil))
		do(s.ctx.Read(nil, a))
		expect(s.ctx, a, want, "a write to the middle")
		expect(s.ctx, a+driver.Addr(at), want[at:], "a read from the middle")
		do(s.ctx.Sync())
		do(s.ctx.Free(a))
		require(s.ctx.Free(a) != nil, "freeing a block twice succeeded")
	}
}

func checkSeparate(s *session) {
	blocks := map[driver.Addr][]byte{}
	for i := range 12 {
		data := pattern(i, 300<<i)
		a := filled(s.ctx, data)
		require(blocks[a] == nil, "the address %#x was given out twice", a)
		if i%3 == 1 {
			do(s.ctx.Free(a))
		} else {
			blocks[a] = data
		}
	}
	for a, data := range blocks {
		expect(s.ctx, a, data, "writing and freeing other blocks")
		do(s.ctx.Free(a))
	}
}

func checkOutOfMemory(s *session) {
	// Beyond any device. Where the driver would grant it, the back end must not pass it on.
	_, err := s.ctx.Alloc(1 << 46)
	require(err != nil, "it granted 64 TiB")
	require(errors.Is(err, driver.ErrOutOfMemory), "asking for 64 TiB did not give out of memory: %w", err)
	_, err = s.ctx.Alloc(0)
	require(err != nil && !errors.Is(err, driver.ErrOutOfMemory), "asking for 0 bytes gave: %v", err)
	data := pattern(1, 4096)
	expect(s.ctx, filled(s.ctx, data), data, "a refusal")
}

func checkZero(s *session) {
	z := capability[driver.Zeroer](s.ctx, "fill")
	want := pattern(1, mib)
	a := filled(s.ctx, want)
	do(z.Zero(a, 0))
	do(z.Zero(a+3, mib-10))
	clear(want[3 : mib-7])
	expect(s.ctx, a, want, "clearing the middle")
}

func checkCopy(s *session) {
	c := capability[driver.Copier](s.ctx, "copy of its own")
	for i, from := range []driver.Context{s.ctx, s.open(s.dev)} {
		data := pattern(i, mib)
		want := pattern(10+i, mib)
		src := filled(from, data)
		dst := filled(s.ctx, want)
		do(c.Copy(dst, from, src, 0))
		do(c.Copy(dst+5, from, src+1, mib-9))
		do(from.Free(src)) // Copy must have finished with it
		copy(want[5:], data[1:mib-8])
		expect(s.ctx, dst, want, "a copy")
	}
}

// checkPeerCopy copies both ways, between blocks and pages, and between pages
// mapped before and after the first copy.
func checkPeerCopy(s *session) {
	if s.peer == nil {
		do(skipped("there is no second device"))
	}
	ends := [2]driver.Context{s.ctx, s.open(s.peer)}
	var addrs [2][]driver.Addr
	for round := range 2 {
		for i, ctx := range ends {
			addrs[i] = append(addrs[i], must(ctx.Alloc(mib)))
			if m, ok := ctx.(driver.Mapper); ok {
				a := must(m.Reserve(m.Granularity()))
				do(m.Map(a, newPages(m, 1)))
				addrs[i] = append(addrs[i], a)
			}
		}
		for i, to := range ends {
			from := ends[1-i]
			for j, dst := range addrs[i] {
				for k, src := range addrs[1-i] {
					data := pattern(round<<12|i<<8|j<<4|k, 70<<10)
					do(from.Write(src, data))
					do(capability[driver.Copier](to, "copy of its own").Copy(dst, from, src, int64(len(data))))
					do(from.Write(src, make([]byte, len(data))))
					expect(to, dst, data, "a copy between devices")
				}
			}
		}
	}
}

func checkHostView(s *session) {
	v := capability[driver.HostVisible](s.ctx, "memory that the CPU addresses")
	want := pattern(1, mib)
	a := filled(s.ctx, want)
	view := v.Bytes(a+8, 100)
	require(len(view) == 100 && cap(view) == 100, "a view of 100 bytes has length %d and capacity %d", len(view), cap(view))
	same(view, want[8:108], "a write")
	view[0]++
	want[8]++
	expect(s.ctx, a, want, "a change through a view")
	do(s.ctx.Free(a))
	_ = string(view) // must not fault
}

func checkGoroutines(s *session) {
	contexts := []driver.Context{s.ctx}
	if s.peer != nil {
		contexts = append(contexts, s.open(s.peer))
	}
	errs := make([]error, 8)
	var wg sync.WaitGroup
	for g := range errs {
		wg.Go(func() {
			errs[g] = catch(func() {
				for round := range 12 {
					useEverything(contexts[(g+round)%len(contexts)], g<<8|round)
				}
			})
		})
	}
	wg.Wait()
	for _, err := range errs {
		do(err)
	}
}

// useEverything uses each capability of ctx once.
func useEverything(ctx driver.Context, seed int) {
	data := pattern(seed, 20<<10)
	a := filled(ctx, data)
	if f, ok := ctx.(driver.Fencer); ok {
		e := must(f.Record(0))
		do(f.Wait(e))
		do(f.FreeEvent(e))
	}
	expect(ctx, a, data, "work on other goroutines")
	do(ctx.Free(a))
	if m, ok := ctx.(driver.Mapper); ok {
		a := must(m.Reserve(m.Granularity()))
		pages := newPages(m, 1)
		do(m.Map(a, pages))
		do(ctx.Write(a, data))
		expect(ctx, a, data, "mapping on other goroutines")
		do(m.Unmap(a, m.Granularity()))
		do(m.FreePage(pages[0]))
		do(m.Unreserve(a))
	}
}

// checkClose closes a context that still holds one of everything, which must not
// disturb another context on the device.
func checkClose(s *session) {
	data := pattern(1, 4096)
	kept := filled(s.ctx, data)
	other := s.open(s.dev)
	a := filled(other, data)
	if m, ok := other.(driver.Mapper); ok {
		do(m.Map(must(m.Reserve(4*m.Granularity())), newPages(m, 1, 1, 1)[:2]))
	}
	if st, ok := other.(driver.Stager); ok {
		must(st.StartWrite(a, must(st.Staging(4096))))
	}
	do(other.Close())
	expect(s.ctx, kept, data, "closing another context")
}
