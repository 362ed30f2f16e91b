package berthprom

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/berth/berth/modelcache"
)

// NewCacheCollector returns a collector that reads a model cache at each scrape. Every
// metric has a device label. To register several caches of one device, give each a label
// of its own with [prometheus.WrapRegistererWith].
//
//	berth_model_cache_models              loaded now
//	berth_model_cache_models_in_use
//	berth_model_cache_bytes               held by models, or reserved for loads
//	berth_model_cache_waiting             callers that wait for a model
//	berth_model_cache_hits_total
//	berth_model_cache_misses_total
//	berth_model_cache_loads_total
//	berth_model_cache_load_errors_total
//	berth_model_cache_load_seconds_total
//	berth_model_cache_evictions_total     models dropped to make room
//	berth_model_cache_expirations_total   models dropped for being idle
func NewCacheCollector[T any](cache *modelcache.Cache[T]) prometheus.Collector {
	c := &cacheCollector{stats: cache.Stats}
	device := prometheus.Labels{"device": cache.Stats().Device.String()}
	for _, def := range cacheMetrics {
		c.descs = append(c.descs, prometheus.NewDesc("berth_model_cache_"+def.name, def.help, nil, device))
	}
	return c
}

type cacheCollector struct {
	stats func() modelcache.Stats
	descs []*prometheus.Desc // one for each of cacheMetrics
}

var cacheMetrics = []struct {
	name, help string
	read       func(modelcache.Stats) float64
}{
	{"models", "Models that are loaded.",
		func(s modelcache.Stats) float64 { return float64(s.Models) }},
	{"models_in_use", "Models that a caller holds.",
		func(s modelcache.Stats) float64 { return float64(s.InUse) }},
	{"bytes", "Memory that models hold, or that is reserved for loads.",
		func(s modelcache.Stats) float64 { return float64(s.Bytes) }},
	{"waiting", "Callers that wait for a model.",
		func(s modelcache.Stats) float64 { return float64(s.Waiting) }},
	{"hits_total", "Callers whose model was loaded already.",
		func(s modelcache.Stats) float64 { return float64(s.Hits) }},
	{"misses_total", "Callers that had to wait for a load.",
		func(s modelcache.Stats) float64 { return float64(s.Misses) }},
	{"loads_total", "Loads that succeeded.",
		func(s modelcache.Stats) float64 { return float64(s.Loads) }},
	{"load_errors_total", "Loads that failed.",
		func(s modelcache.Stats) float64 { return float64(s.LoadErrors) }},
	{"load_seconds_total", "Time spent loading.",
		func(s modelcache.Stats) float64 { return s.LoadTime.Seconds() }},
	{"evictions_total", "Models dropped to make room.",
		func(s modelcache.Stats) float64 { return float64(s.Evictions) }},
	{"expirations_total", "Models dropped for being idle.",
		func(s modelcache.Stats) float64 { return float64(s.Expirations) }},
}

func (c *cacheCollector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		out <- desc
	}
}

func (c *cacheCollector) Collect(out chan<- prometheus.Metric) {
	stats := c.stats()
	for i, def := range cacheMetrics {
		out <- prometheus.MustNewConstMetric(c.descs[i], kindOf(def.name), def.read(stats))
	}
}

// kindOf says that a name that ends in _total is a counter's, and any other a gauge's.
func kindOf(name string) prometheus.ValueType {
	if strings.HasSuffix(name, "_total") {
		return prometheus.CounterValue
	}
	return prometheus.GaugeValue
}
