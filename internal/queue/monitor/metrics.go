package monitor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/berth/berth/internal/queue/ledger"
)

// A gauge is one family of metrics. Its value reports false where it is unknown.
type gauge[T any] struct {
	name, help string
	value      func(T) (float64, bool)
}

func number[N int | int64 | float64](n *N) (float64, bool) { return float64(value(n)), n != nil }

func writeFamilies[T any](b *strings.Builder, rows []T, labelsOf func(T) string, gauges ...gauge[T]) {
	for _, g := range gauges {
		head := fmt.Sprintf("# HELP berth_%s %s\n# TYPE berth_%[1]s gauge\n", g.name, g.help)
		for _, row := range rows {
			if v, ok := g.value(row); ok {
				fmt.Fprintf(b, "%sberth_%s{%s} %s\n", head, g.name, labelsOf(row), strconv.FormatFloat(v, 'f', -1, 64))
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
			index[j.labels()], jobs = len(jobs), append(jobs, j)
		} else if j.Used != nil {
			jobs[i].Used = new(value(jobs[i].Used) + *j.Used)
		}
	}
	return jobs
}

// Metrics returns the snapshot in Prometheus's text format. What is unknown is left out.
func (s Snapshot) Metrics() string {
	var b strings.Builder
	writeFamilies(&b, s.Devices, Device.labels, []gauge[Device]{
		{"device_total_bytes", "Memory of the device.", func(d Device) (float64, bool) { return number(d.Total) }},
		{"device_used_bytes", "Memory in use by any process.", func(d Device) (float64, bool) { return number(d.Used) }},
		{"device_claimed_bytes", "Memory claimed by running jobs, used or not.", func(d Device) (float64, bool) { return number(d.Claimed) }},
		{"device_outside_bytes", "Memory in use outside the queue.", func(d Device) (float64, bool) { return number(d.Outside) }},
		{"device_available_bytes", "Memory that a new job could claim.", func(d Device) (float64, bool) { return number(d.Available) }},
		{"device_load_ratio", "Part of recent time in which a kernel ran.", func(d Device) (float64, bool) { return value(d.Load) / 100, d.Load != nil }},
		{"device_temperature_celsius", "Temperature of the GPU.", func(d Device) (float64, bool) { return number(d.Celsius) }},
		{"device_power_watts", "Power drawn.", func(d Device) (float64, bool) { return number(d.Watts) }},
		{"device_power_limit_watts", "Power allowed.", func(d Device) (float64, bool) { return number(d.WattsLimit) }},
	}...)
	writeFamilies(&b, []ledger.State{ledger.Running, ledger.Waiting, ledger.Outside},
		func(state ledger.State) string { return labels("state", string(state)) },
		gauge[ledger.State]{"jobs", "Number of jobs.", func(state ledger.State) (float64, bool) { return float64(s.count(state)), true }})
	writeFamilies(&b, s.distinctJobs(), Job.labels, []gauge[Job]{
		{"job_claim_bytes", "The job's claim on each of its devices.", func(j Job) (float64, bool) { return number(j.Claim) }},
		{"job_used_bytes", "The job's use of all devices together.", func(j Job) (float64, bool) { return number(j.Used) }},
		{"job_stray_devices", "Devices that the job uses and was not given.", func(j Job) (float64, bool) { return float64(len(j.Stray)), j.State == ledger.Running }},
		{"job_since_timestamp_seconds", "When the job began to run or to wait.", func(j Job) (float64, bool) { return float64(value(j.Since).Unix()), j.Since != nil }},
	}...)
	return b.String()
}

// listenAddress completes PORT, :PORT or HOST:PORT. Users' and jobs' names are on
// the page, so without a host it is loopback and not every interface.
func listenAddress(address string) (string, error) {
	typed := address
	if address = strings.TrimSpace(address); !strings.Contains(address, ":") {
		address = ":" + address
	}
	host, port, err := net.SplitHostPort(address)
	if _, bad := strconv.ParseUint(port, 10, 16); err != nil || bad != nil {
		return "", fmt.Errorf("cannot listen on %q: want PORT or HOST:PORT, such as 9400 or 0.0.0.0:9400", typed)
	}
	return net.JoinHostPort(cmp.Or(host, "127.0.0.1"), port), nil
}

// Serve answers GET /metrics on address until ctx ends. It calls ready with the
// page's URL once it is listening.
func (m *Monitor) Serve(ctx context.Context, address string, ready func(url string)) error {
	address, err := listenAddress(address)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("%w; choose another address or port", err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /{$}", http.RedirectHandler("/metrics", http.StatusFound))
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, _ *http.Request) {
		s, err := m.Snapshot()
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		_, _ = w.Write([]byte(s.Metrics())) // a scraper that has gone needs no answer
	})
	server := &http.Server{Handler: mux, ReadTimeout: time.Minute, WriteTimeout: 2 * time.Minute, IdleTimeout: 5 * time.Minute, MaxHeaderBytes: 64 << 10}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	ready("http://" + listener.Addr().String() + "/metrics")
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
