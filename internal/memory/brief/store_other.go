//go:build !amd64 || race

package brief

import "sync/atomic"

func storeZero(p *uint32) { atomic.StoreUint32(p, 0) }
