//go:build !linux

package child

// Only Linux shows which signals are pending for another process, so elsewhere there is no witness.
type witness struct{ pid int }

func startWitness() *witness        { return nil }
func (*witness) pending() signalSet { return 0 }
func (*witness) stop()              {}
