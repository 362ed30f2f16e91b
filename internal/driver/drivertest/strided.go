package drivertest

import "github.com/berth/berth/internal/driver"

// checkStrided copies runs of an odd width between odd strides, in all three directions.
// The bytes between the runs must stay as they were.
func checkStrided(s *session) {
	c := capability[driver.StridedCopier](s.ctx, "strided copy")
	const n = 256 << 10
	strides := driver.Strides{Width: 1001, Count: 37, Dst: 4099, Src: 1500}
	source := pattern(1, n)
	before := pattern(2, n)
	after := pattern(2, n)
	for i := range strides.Count {
		copy(after[3+i*strides.Dst:][:strides.Width], source[5+i*strides.Src:])
	}
	src := filled(s.ctx, source)

	dst := filled(s.ctx, before)
	do(c.CopyStrided(dst, src, driver.Strides{Width: 8, Dst: 8, Src: 8}))
	do(c.CopyStrided(dst+3, src+5, strides))
	expect(s.ctx, dst, after, "a strided copy")

	dst = filled(s.ctx, before)
	do(c.WriteStrided(dst+3, source[5:], strides))
	expect(s.ctx, dst, after, "a strided write")

	do(c.ReadStrided(before[3:], src+5, strides))
	same(before, after, "a strided read")
	require(c.ReadStrided(before[:n/2], src, strides) != nil, "a strided read past the end of its slice succeeded")
}
