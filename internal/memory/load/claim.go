package load

import (
	"fmt"
	"strconv"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/queue/torchenv"
	"github.com/berth/berth/shard"
	"github.com/berth/berth/tensorfile"
)

// ContextSize is what a claim allows for a process's context on a GPU.
const ContextSize = berth.Size(torchenv.ContextBytes)

// A Claim is what a job must ask for to hold a model's weights on GPUs.
type Claim struct {
	GPUs int
	Mem  berth.Size // on each
}

// Flags returns the claim as berth run takes it.
func (c Claim) Flags() string {
	mem := "--mem " + strconv.FormatFloat(float64(c.Mem)/float64(berth.GiB), 'f', -1, 64) + "GiB"
	if c.GPUs > 1 {
		return fmt.Sprintf("--gpus %d %s", c.GPUs, mem)
	}
	return mem
}

// claimFor follows a plan that uses GPUs alone. For any other, or none, it returns what
// one GPU would need to hold the whole model.
func claimFor(entries []tensorfile.Entry, plan shard.Map) Claim {
	const (
		block = 512             // what an allocator rounds each tensor up to
		slack = 32 * berth.MiB  // for its part-filled pages
		step  = 256 * berth.MiB // makes a figure that is easy to type
	)
	var total, largest berth.Size
	byDevice := map[berth.Device]berth.Size{}
	for _, e := range entries {
		if e.TiedTo == "" {
			size := roundUp(e.Bytes, block)
			total += size
			byDevice[plan[e.Name]] += size
			largest = max(largest, byDevice[plan[e.Name]])
		}
	}
	c := Claim{GPUs: max(1, len(byDevice)), Mem: largest}
	if _, usesHost := byDevice[berth.CPU()]; usesHost {
		c = Claim{GPUs: 1, Mem: total}
	}
	c.Mem = roundUp(c.Mem+slack+ContextSize, step)
	return c
}

func roundUp(n, step berth.Size) berth.Size { return (n + step - 1) / step * step }
