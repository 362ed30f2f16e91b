//go:build !race

package brief

// storeZero sets *p to zero after all earlier reads and writes. On amd64 every store
// does that, whereas sync/atomic's also waits until the other cores have seen it.
//
//go:noescape
func storeZero(p *uint32)
