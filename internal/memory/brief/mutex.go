// Package brief has a mutex that costs a brief holder one atomic operation.
package brief

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// A Mutex has a cheaper way in for a brief holder: one that takes no other lock and
// calls no driver. The two atomic operations of a sync.Mutex would be over half of a hit
// in the pool. The second is needed only to learn whom to wake, and here nobody sleeps
// on a brief holder, so it leaves with a plain store.
//
// Whoever has set held owns the Mutex. A long holder owns line as well, and so does the
// one goroutine that polls held. All other waiters sleep on line.
type Mutex struct {
	held uint32
	line sync.Mutex
}

// Lock takes l for any length of time.
func (l *Mutex) Lock() {
	l.line.Lock()
	for tries := 0; !atomic.CompareAndSwapUint32(&l.held, 0, 1); tries++ {
		if tries < 64 {
			runtime.Gosched()
		} else {
			time.Sleep(20 * time.Microsecond) // the holder's thread has lost its core
		}
	}
}

// Unlock ends a Lock.
func (l *Mutex) Unlock() {
	storeZero(&l.held)
	l.line.Unlock()
}

// Enter takes l for a brief holder.
func (l *Mutex) Enter() {
	if !atomic.CompareAndSwapUint32(&l.held, 0, 1) {
		l.enterInTurn()
	}
}

func (l *Mutex) enterInTurn() {
	l.Lock()
	l.line.Unlock()
}

// Leave ends an Enter.
func (l *Mutex) Leave() { storeZero(&l.held) }
