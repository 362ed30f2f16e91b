package cuda

import (
	"errors"
	"slices"
	"unsafe"

	"github.com/berth/berth/internal/driver"
)

// complete runs start on the default stream, as cudaMemcpy would, and waits for
// it. No Async suffix does not mean finished: fills and copies between devices
// return early, and a copy from pageable memory returns once it is staged.
func (c *gpuContext) complete(n int64, start func() error) error {
	if n == 0 {
		return nil
	}
	return c.do(func() error {
		if err := start(); err != nil {
			return err
		}
		return c.drainOnError(c.lib.call("cuStreamSynchronize", defaultStream))
	})
}

// drainOnError returns err. If that is a failure, it first tries to let queued work
// finish, because the caller will take it that none is left.
func (c *gpuContext) drainOnError(err error) error {
	if err != nil {
		_ = c.synchronize()
	}
	return err
}

func (c *gpuContext) Write(dst driver.Addr, src []byte) error {
	return c.complete(int64(len(src)), func() error {
		return c.lib.call("cuMemcpyHtoD_v2", uintptr(dst), uintptr(unsafe.Pointer(&src[0])), uintptr(len(src)))
	})
}

func (c *gpuContext) Read(dst []byte, src driver.Addr) error {
	if len(dst) == 0 {
		return nil
	}
	// A copy to the host is the one kind that is complete on return.
	return c.do(func() error {
		return c.lib.call("cuMemcpyDtoH_v2", uintptr(unsafe.Pointer(&dst[0])), uintptr(src), uintptr(len(dst)))
	})
}

func (c *gpuContext) Zero(dst driver.Addr, n int64) error {
	return c.complete(n, func() error { return c.lib.call("cuMemsetD8_v2", uintptr(dst), 0, uintptr(n)) })
}

func (c *gpuContext) Copy(dst driver.Addr, from driver.Context, src driver.Addr, n int64) error {
	var source *gpuContext
	switch from := from.(type) {
	case *gpuContext:
		source = from
	case mapper:
		source = from.gpuContext
	default:
		return errors.ErrUnsupported
	}
	if source.dev == c.dev {
		return c.complete(n, func() error { return c.lib.call("cuMemcpyDtoD_v2", uintptr(dst), uintptr(src), uintptr(n)) })
	}
	c.enablePeer(source)
	source.enablePeer(c)
	return c.complete(n, func() error {
		return c.lib.call("cuMemcpyPeerAsync", uintptr(dst), c.handle, uintptr(src), source.handle, uintptr(n), defaultStream)
	})
}

// enablePeer lets c's device reach the peer's blocks, and the peer reach c's
// pages, so that copies go straight between the cards. It acts once for each
// peer. Wherever it fails, the driver copies through the host instead.
func (c *gpuContext) enablePeer(peer *gpuContext) {
	_ = c.change(func() error {
		if c.peers[peer.dev] == peer {
			return nil
		}
		c.peers[peer.dev] = peer
		if c.canReach(peer) {
			_ = c.lib.call("cuCtxEnablePeerAccess", peer.handle, 0)
		}
		grant := accessDesc{peer.location(), accessReadWrite}
		if c.granularity == 0 || slices.Contains(c.access, grant) || !peer.canReach(c) {
			return nil
		}
		access := append(slices.Clip(c.access), grant)
		for a, n := range c.mapped {
			if err := c.setAccess(a, n, access); err != nil {
				return err
			}
		}
		c.access = access
		return nil
	})
}

func (c *gpuContext) canReach(peer *gpuContext) bool {
	var can int32
	err := c.lib.call("cuDeviceCanAccessPeer", uintptr(unsafe.Pointer(&can)), c.card.Handle, peer.card.Handle)
	return err == nil && can != 0
}
