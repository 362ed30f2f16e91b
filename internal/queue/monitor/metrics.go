package monitor

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/berth/berth/internal/queue/ledger"
)

// A gauge is one family of metrics. Its value is nil where it is unknown.
type gauge[T any] struct {
	name, help string
	value      func(T) *float64
}

func number[N int | int64](n *N) *float64 {
	if n == nil {
		return nil
	}
	return new(float64(*n))
}

func flag(set bool) *float64 {
	if set {
		return new(1.0)
	}
	return new(0.0)
}

var deviceGauges = []gauge[Device]{
	{"device_total_bytes", "Memory of the device.", func(d Device) *float64 { return number(d.Total) }},
	{"device_used_bytes", "Memory in use by any process.", func(d Device) *float64 { return number(d.Used) }},
	{"device_claimed_bytes", "Memory claimed by running jobs, used or not.", func(d Device) *float64 { return number(d.Claimed) }},
	{"device_outside_bytes", "Memory in use outside the queue.", func(d Device) *float64 { return number(d.Outside) }},
	{"device_available_bytes", "Memory that a new job could claim.", func(d Device) *float64 { return number(d.Available) }},
	{"device_load_ratio", "Part of recent time in which a kernel ran.", Device.loadRatio},
	{"device_temperature_celsius", "Temperature of the GPU.", func(d Device) *float64 { return d.Celsius }},
	{"device_power_watts", "Power drawn.", func(d Device) *float64 { return d.Watts }},
	{"device_power_limit_watts", "Power allowed.", func(d Device) *float64 { return d.WattsLimit }},
	{"device_drained", "1 if the device takes no new job.", func(d Device) *float64 { return flag(d.Drained) }},
}

var jobGauges = []gauge[Job]{
	{"job_claim_bytes", "The job's claim on each of its devices.", func(j Job) *float64 { return number(j.Claim) }},
	{"job_used_bytes", "The job's use of all devices together.", func(j Job) *float64 { return number(j.Used) }},
	{"job_stray_devices", "Devices that the job uses and was not given.", Job.strayCount},
	{"job_since_timestamp_seconds", "When the job began to run or to wait.", Job.timestamp},
	{"job_idle_seconds", "For how long its GPUs have done no work for the job.", func(j Job) *float64 { return j.IdleSeconds }},
}

func (d Device) loadRatio() *float64 {
	if d.Load == nil {
		return nil
	}
	return new(*d.Load / 100)
}

func (j Job) strayCount() *float64 {
	if j.State != ledger.Running {
		return nil
	}
	return new(float64(len(j.Stray)))
}

func (j Job) timestamp() *float64 {
	if j.Since == nil {
		return nil
	}
	return new(float64(j.Since.Unix()))
}

func writeFamilies[T any](b *strings.Builder, rows []T, labelsOf func(T) string, gauges ...gauge[T]) {
	for _, g := range gauges {
		head := fmt.Sprintf("# HELP berth_%s %s\n# TYPE berth_%[1]s gauge\n", g.name, g.help)
		for _, row := range rows {
			if v := g.value(row); v != nil {
				fmt.Fprintf(b, "%sberth_%s{%s} %s\n", head, g.name, labelsOf(row), strconv.FormatFloat(*v, 'f', -1, 64))
				head = ""
			}
		}
	}
}

// labels writes pairs of names and values.
func labels(pairs ...string) string {
	var b strings.Builder
	for i := 0; i < len(pairs); i += 2 {
		b.WriteString("," + pairs[i] + `="`)
		for _, r := range pairs[i+1] { // which turns bytes that are not UTF-8 into U+FFFD
			switch {
			case r == '\\' || r == '"':
				b.WriteString(`\` + string(r))
			case r == '\n':
				b.WriteString(`\n`)
			case unicode.In(r, unicode.Cc, unicode.Bidi_Control):
				b.WriteRune(unicode.ReplacementChar) // the format has no escape for it
			default:
				b.WriteRune(r)
			}
		}
		b.WriteByte('"')
	}
	return b.String()[1:]
}

func (d Device) labels() string {
	return labels("device", d.Device, "uuid", d.UUID, "name", d.Name, "simulated", strconv.FormatBool(d.Simulated))
}

func (j Job) labels() string {
	return labels("id", value(j.ID), "user", value(j.User), "name", value(j.Name), "state", string(j.State),
		"pid", format("%d", j.PID), "devices", strings.Join(j.Devices, ","))
}

// distinctJobs adds up outsiders that nothing tells apart, since Prometheus
// refuses a page on which a series comes twice.
func (s Snapshot) distinctJobs() (jobs []Job) {
	index := map[string]int{}
	for _, j := range s.Jobs {
		if i, again := index[j.labels()]; !again {
			index[j.labels()] = len(jobs)
			jobs = append(jobs, j)
		} else if j.Used != nil {
			jobs[i].Used = new(value(jobs[i].Used) + *j.Used)
		}
	}
	return jobs
}

// Metrics returns the snapshot in Prometheus's text format. What is unknown is left out.
func (s Snapshot) Metrics() string {
	var b strings.Builder
	writeFamilies(&b, s.Devices, Device.labels, deviceGauges...)
	writeFamilies(&b, []ledger.State{ledger.Running, ledger.Waiting, ledger.Outside},
		func(state ledger.State) string { return labels("state", string(state)) },
		gauge[ledger.State]{"jobs", "Number of jobs.", func(state ledger.State) *float64 { return number(new(s.count(state))) }})
	writeFamilies(&b, s.distinctJobs(), Job.labels, jobGauges...)
	return b.String()
}
