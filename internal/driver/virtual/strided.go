package virtual

import "github.com/berth/berth/internal/driver"

// eachRun is one driver call that hands fn the offsets of every run.
func (c *context) eachRun(op string, s driver.Strides, fn func(dst, src int64) error) error {
	return c.call(op, func() error {
		for i := int64(0); i < s.Count && s.Width > 0; i++ {
			if err := fn(i*s.Dst, i*s.Src); err != nil {
				return err
			}
		}
		return nil
	})
}

func (c *context) CopyStrided(dst, src driver.Addr, s driver.Strides) error {
	buf := make([]byte, min(s.Width, chunkSize))
	return c.eachRun("CopyStrided", s, func(to, from int64) error {
		for done := int64(0); done < s.Width; done += chunkSize {
			piece := buf[:min(s.Width-done, chunkSize)]
			if err := c.load(piece, src+driver.Addr(from+done)); err != nil {
				return err
			}
			if err := c.store(dst+driver.Addr(to+done), piece, int64(len(piece))); err != nil {
				return err
			}
		}
		return nil
	})
}

func (c *context) WriteStrided(dst driver.Addr, src []byte, s driver.Strides) error {
	if err := s.Check(len(src), s.Src); err != nil {
		return c.dev.wrap("WriteStrided", err)
	}
	return c.eachRun("WriteStrided", s, func(to, from int64) error {
		return c.store(dst+driver.Addr(to), src[from:from+s.Width], s.Width)
	})
}

func (c *context) ReadStrided(dst []byte, src driver.Addr, s driver.Strides) error {
	if err := s.Check(len(dst), s.Dst); err != nil {
		return c.dev.wrap("ReadStrided", err)
	}
	return c.eachRun("ReadStrided", s, func(to, from int64) error {
		return c.load(dst[to:to+s.Width], src+driver.Addr(from))
	})
}
