// Package shard spreads a model that is too large for one device over the GPUs and then
// the host. [Plan] decides from a file's headers alone, and [Load] carries the plan out.
package shard

import (
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/text/errtext"
	"github.com/berth/berth/tensorfile"
)

// A Map gives the device of each tensor, by name.
type Map map[string]berth.Device

// A Budget lets a plan use a device.
type Budget struct {
	Device berth.Device
	Bytes  berth.Size // the most to put there; zero means all that is available
}

// Options adjust a plan. The zero value fills the Manager's GPUs in order, then the host.
type Options struct {
	// Budgets, if there are any, are the only devices to use. GPUs are filled in the
	// order given, and the CPU last.
	Budgets []Budget

	// NoSplit changes what counts as a layer. Each pattern is the start of some names, in
	// whole dotted parts, with wildcards as for [path.Match]. "encoder" keeps the whole
	// encoder together; "model.layers.*.experts.*" lets experts go apart.
	NoSplit []string

	// Balanced spreads the layers over all the GPUs in proportion to their room, even if
	// fewer would hold them.
	Balanced bool
}

// pageSlack is left on each GPU for the part-filled last pages of its pool.
const pageSlack = 4 * berth.MiB

// A bin is the room on one device.
type bin struct {
	device      berth.Device
	onHost      bool // it is the CPU, or shares its memory
	room, taken berth.Size
}

func (b *bin) isGPU() bool { return b.device.Kind() != berth.KindCPU }

// Plan assigns each entry to a device. It allocates nothing, opens no device and holds
// no room. A device's room is its [berth.Memory].Available, which leaves out headroom and
// other jobs' leases; the headroom has to cover the context of a GPU not yet in use.
//
// A model that fits on one GPU goes to the first such. Otherwise layers stay whole, and
// neighbours stay together as far as they can. A layer is the tensors whose names agree up
// to the first number, as in "model.layers.3", or without one, in all but the last part.
// Tied tensors count once and share a device, and so do their layers.
//
// If the model does not fit, the error matches [berth.ErrOutOfMemory].
func Plan(m *berth.Manager, entries []tensorfile.Entry, o Options) (Map, error) {
	layers, err := layersOf(entries, o.NoSplit)
	if err != nil {
		return nil, err
	}
	p, err := newPacker(m, o.Budgets)
	if err != nil {
		return nil, err
	}
	for _, l := range layers {
		p.total = sum(p.total, l.bytes)
	}
	if !o.Balanced {
		p.current = max(0, slices.IndexFunc(p.gpus, func(b *bin) bool { return p.fits(b, p.total) }))
	}
	plan := make(Map, len(entries))
	for _, l := range layers {
		if o.Balanced {
			p.balance(l.bytes)
		}
		b := p.take(l.bytes)
		if b == nil {
			return nil, p.refusal(l)
		}
		for _, name := range l.tensors {
			plan[name] = b.device
		}
	}
	return plan, nil
}

// A packer fills bins with layers, one after another.
type packer struct {
	gpus     []*bin
	host     *bin       // nil if it may not be used
	hostRoom berth.Size // what is left for the CPU and unified GPUs together
	current  int        // the GPU that took the last layer
	total    berth.Size
}

func newPacker(m *berth.Manager, budgets []Budget) (*packer, error) {
	if len(budgets) == 0 {
		for _, d := range m.Devices() {
			budgets = append(budgets, Budget{Device: d})
		}
	}
	host, err := binOf(m, Budget{Device: berth.CPU()})
	if err != nil {
		return nil, err
	}
	p := &packer{hostRoom: host.room}
	for _, budget := range budgets {
		b, err := binOf(m, budget)
		switch {
		case err != nil:
			return nil, err
		case slices.ContainsFunc(p.bins(), func(other *bin) bool { return other.device == b.device }):
			return nil, fmt.Errorf("shard: %s has two budgets; give each device one", b.device)
		case b.isGPU():
			p.gpus = append(p.gpus, b)
		default:
			p.host = b
		}
	}
	return p, nil
}

func binOf(m *berth.Manager, budget Budget) (*bin, error) {
	if budget.Bytes < 0 {
		return nil, fmt.Errorf("shard: the budget of %s is %s; it cannot be negative", budget.Device, budget.Bytes)
	}
	h, err := m.Handle(budget.Device)
	if err != nil {
		return nil, err
	}
	mem, err := h.Memory()
	if err != nil {
		return nil, err
	}
	b := &bin{device: h.Device(), room: mem.Available}
	b.onHost = !b.isGPU() || h.Info().Unified
	if b.isGPU() {
		b.room = max(0, b.room-pageSlack)
	}
	if budget.Bytes > 0 {
		b.room = min(b.room, budget.Bytes)
	}
	return b, nil
}

func (p *packer) bins() []*bin {
	if p.host == nil {
		return p.gpus
	}
	return append(slices.Clip(p.gpus), p.host)
}

func (p *packer) fits(b *bin, n berth.Size) bool {
	return n <= b.room-b.taken && (!b.onHost || n <= p.hostRoom)
}

// take finds room for n bytes: on the current GPU or a later one, in what earlier ones have
// left, and last on the host.
func (p *packer) take(n berth.Size) *bin {
	for i, b := range slices.Concat(p.gpus[p.current:], p.gpus[:p.current], p.bins()[len(p.gpus):]) {
		if !p.fits(b, n) {
			continue
		}
		if p.current+i < len(p.gpus) {
			p.current += i
		}
		b.taken += n
		if b.onHost {
			p.hostRoom -= n
		}
		return b
	}
	return nil
}

// balance moves on to the GPU in whose share of the model the middle of the next n bytes
// lies.
func (p *packer) balance(n berth.Size) {
	var room, placed float64
	for _, b := range p.gpus {
		room += float64(b.room)
		placed += float64(b.taken)
	}
	share := 0.0
	for i, b := range p.gpus {
		share += float64(b.room) / room * min(room, float64(p.total))
		if placed+float64(n)/2 <= share {
			p.current = max(p.current, i)
			return
		}
	}
}

func (p *packer) refusal(l *layer) error {
	var have []string
	var room berth.Size
	for _, b := range p.bins() {
		have = append(have, fmt.Sprintf("%s on %s", b.room, b.device))
		room += b.room
	}
	remedy := "free memory, use more devices, or load the model as a smaller dtype"
	if p.total <= room {
		what := fmt.Sprintf("layer %q", l.name)
		if l.joined > 0 {
			what += fmt.Sprintf(" and %d more that are tied to it", l.joined)
		}
		remedy = fmt.Sprintf("no one device has %s left for %s; free memory, or choose smaller layers with shard.Options.NoSplit",
			l.bytes, what)
	}
	return errtext.Newf(berth.ErrOutOfMemory, "shard: out of memory: the model needs %s, and there is room for %s; %s",
		p.total, strings.Join(have, ", "), remedy)
}
