package drivertest

import "github.com/berth/berth/internal/driver"

func checkEvents(s *session) {
	f := capability[driver.Fencer](s.ctx, "events")
	first := must(f.Record(0))
	second := must(f.Record(0))
	require(first != second, "two events are the same")
	must(f.Done(first)) // either answer is right, but "not yet" is no error
	do(f.Wait(second))
	require(must(f.Done(second)), "an event is not done after waiting for it")
	require(must(f.Done(first)), "an event is not done after a later one on its stream")
	third := must(f.Record(0))
	do(s.ctx.Sync())
	require(must(f.Done(third)), "an event is not done after synchronising")
	for _, e := range []driver.Event{first, second, third} {
		do(f.FreeEvent(e))
	}
}

// checkStaging moves a block up and down through two buffers, as loading does.
func checkStaging(s *session) {
	const piece, pieces = 256 << 10, 6
	st := capability[driver.Stager](s.ctx, "background copies")
	buffers := [2][]byte{must(st.Staging(piece)), must(st.Staging(2 * piece))[piece:]}
	require(len(buffers[0]) == piece, "a staging buffer of %d bytes has %d", piece, len(buffers[0]))
	finish := func(e driver.Event) {
		do(st.Wait(e))
		do(st.FreeEvent(e))
	}
	want := pattern(1, piece*pieces)
	a := must(s.ctx.Alloc(piece * pieces))
	var events [2]driver.Event
	for i := range pieces + 2 {
		if i >= 2 {
			finish(events[i%2])
		}
		if i < pieces {
			copy(buffers[i%2], want[i*piece:])
			events[i%2] = must(st.StartWrite(a+driver.Addr(i*piece), buffers[i%2]))
		}
	}
	expect(s.ctx, a, want, "background writes")

	want = pattern(2, piece*pieces)
	do(s.ctx.Write(a, want))
	var got []byte
	for i := range pieces + 2 {
		if i >= 2 {
			finish(events[i%2])
			got = append(got, buffers[i%2]...)
		}
		if i < pieces {
			events[i%2] = must(st.StartRead(buffers[i%2], a+driver.Addr(i*piece)))
		}
	}
	same(got, want, "background reads")
}
