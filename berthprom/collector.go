// Package berthprom exports a Manager's memory figures, and a model cache's, to Prometheus.
//
// Every metric has a device label, such as "cuda:0". Scraping opens no device.
//
//	berth_device_info             1, with the labels name, uuid and simulated
//	berth_device_total_bytes      the device's memory
//	berth_device_free_bytes       what no process uses
//	berth_device_available_bytes  what placement could still put there
//	berth_live_bytes              in this Manager's tensors
//	berth_live_peak_bytes
//	berth_reserved_bytes          live and cached
//	berth_reserved_peak_bytes
//	berth_spilled_bytes           moved to the host under pressure
//	berth_limit_bytes             absent where there is no limit
//	berth_charged_bytes           of the live bytes, those that other libraries hold
//	berth_set_aside_bytes         the unused part of reservations
//	berth_waiting                 callers of Reserve that wait for room
//	berth_tensors
//	berth_views
//	berth_allocations_total
//	berth_driver_calls_total
//	berth_page_moves_total
//	berth_out_of_memory_total
//	berth_overdrafts_total
//	berth_leaks_total             tensors that were dropped without being freed
package berthprom

import (
	"cmp"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver/platform"
)

// NewCollector returns a collector that reads m's devices at each scrape. A device
// whose driver does not answer has no berth_device_*_bytes, and a closed Manager has
// no metrics. To register several Managers together, give each a label of its own
// with [prometheus.WrapRegistererWith].
func NewCollector(m *berth.Manager) prometheus.Collector {
	c := &collector{
		manager: m,
		info: prometheus.NewDesc("berth_device_info", "The device's identity.",
			[]string{"device", "name", "uuid", "simulated"}, nil),
	}
	for _, def := range metrics {
		c.descs = append(c.descs, prometheus.NewDesc("berth_"+def.name, def.help, []string{"device"}, nil))
	}
	return c
}

type collector struct {
	manager *berth.Manager
	info    *prometheus.Desc
	descs   []*prometheus.Desc // one for each of metrics
}

// A reading is one device's figures at a scrape.
type reading struct {
	berth.Stats
	berth.Memory
	hasMemory bool
}

var metrics = []struct {
	name, help string
	read       func(*reading) (value int64, known bool)
}{
	{"device_total_bytes", "The device's memory.",
		func(r *reading) (int64, bool) { return int64(r.Total), r.hasMemory }},
	{"device_free_bytes", "Memory that no process uses.",
		func(r *reading) (int64, bool) { return int64(r.Free), r.hasMemory }},
	{"device_available_bytes", "Free and cached memory, less headroom and what other jobs have leased.",
		func(r *reading) (int64, bool) { return int64(r.Available), r.hasMemory }},
	{"live_bytes", "Memory in live tensors.",
		func(r *reading) (int64, bool) { return int64(r.Live), true }},
	{"live_peak_bytes", "The most live memory since the peaks were reset.",
		func(r *reading) (int64, bool) { return int64(r.PeakLive), true }},
	{"reserved_bytes", "Memory held from the driver, live or cached.",
		func(r *reading) (int64, bool) { return int64(r.Reserved), true }},
	{"reserved_peak_bytes", "The most reserved memory since the peaks were reset.",
		func(r *reading) (int64, bool) { return int64(r.PeakReserved), true }},
	{"spilled_bytes", "Tensors of this device that are spilled to the host.",
		func(r *reading) (int64, bool) { return int64(r.Spilled), true }},
	{"limit_bytes", "The limit on reserved memory.",
		func(r *reading) (int64, bool) { return int64(r.Limit), r.Limit > 0 }},
	{"charged_bytes", "Live memory that other libraries hold.",
		func(r *reading) (int64, bool) { return int64(r.Charged), true }},
	{"set_aside_bytes", "The unused part of reservations.",
		func(r *reading) (int64, bool) { return int64(r.SetAside), true }},
	{"waiting", "Callers that wait for a reservation.",
		func(r *reading) (int64, bool) { return r.Waiting, true }},
	{"views", "Live views of tensors.",
		func(r *reading) (int64, bool) { return r.Views, true }},
	{"tensors", "Live tensors.",
		func(r *reading) (int64, bool) { return r.Tensors, true }},
	{"allocations_total", "Blocks handed out.",
		func(r *reading) (int64, bool) { return r.Allocs, true }},
	{"driver_calls_total", "Calls to the driver to get, map or return memory.",
		func(r *reading) (int64, bool) { return r.DriverCalls, true }},
	{"page_moves_total", "Idle pages mapped to another address.",
		func(r *reading) (int64, bool) { return r.PageMoves, true }},
	{"out_of_memory_total", "Allocations that failed for lack of memory.",
		func(r *reading) (int64, bool) { return r.OOMs, true }},
	{"overdrafts_total", "Allocations for a foreign runtime that went past the limit or the ledger.",
		func(r *reading) (int64, bool) { return r.Overdrafts, true }},
	{"leaks_total", "Tensors that were dropped without being freed.",
		func(r *reading) (int64, bool) { return r.Leaks, true }},
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	out <- c.info
	for _, desc := range c.descs {
		out <- desc
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	for _, h := range c.handles() {
		d := h.Device()
		// A driver's strings need not be UTF-8, and a label must be.
		info := h.Info()
		out <- prometheus.MustNewConstMetric(c.info, prometheus.GaugeValue, 1, d.String(),
			strings.ToValidUTF8(info.Name, "?"), strings.ToValidUTF8(info.UUID, "?"), strconv.FormatBool(info.Simulated))

		memory, err := h.Memory()
		r := reading{Stats: h.Stats(), Memory: memory, hasMemory: err == nil}
		for i, def := range metrics {
			if value, known := def.read(&r); known {
				out <- prometheus.MustNewConstMetric(c.descs[i], kindOf(def.name), float64(value), d.String())
			}
		}
	}
}

// handles returns every device that the process sees. Manager.Devices would miss one
// that Config.Devices leaves out but that is used by name.
func (c *collector) handles() (all []*berth.Handle) {
	gpus, _ := platform.GPUs(cmp.Or(c.manager.Config().Platform, platform.Real())) // none is no error here
	for _, name := range append([]string{"cpu"}, platform.Names(gpus)...) {
		d, err := berth.ParseDevice(name)
		if err != nil {
			continue
		}
		if h, err := c.manager.Handle(d); err == nil {
			all = append(all, h)
		}
	}
	return all
}
