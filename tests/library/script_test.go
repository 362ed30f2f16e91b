package library

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/driver/virtual"
)

// TestScripts runs the files in testdata/script. Each "run" starts a machine with
// gpus=N virtual GPUs of 100 MiB, and one more of kind mps if it says so. Its input
// has one command a line; see script.do. Sizes are in MiB. After every command each
// live tensor must still hold its own bytes, and at the end nothing may be left.
func TestScripts(t *testing.T) {
	datadriven.Walk(t, "testdata/script", func(t *testing.T, path string) {
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			s := newScript(t, d)
			var out strings.Builder
			for line := range strings.Lines(d.Input) {
				if result := s.run(line); result != "" {
					fmt.Fprintf(&out, "%s: %s\n", strings.TrimSpace(line), result)
				}
				if !s.m.Config().Spill { // reading would bring spilled tensors back
					s.checkContents()
				}
			}
			s.finish()
			return out.String()
		})
	})
}

type script struct {
	rig
	pos     string
	gpus    []*virtual.Device
	tensors map[string]*berth.Tensor
	marks   map[string][]byte // what each tensor's ends were filled with
	buffers map[string]*berth.Buffer
	vacate  map[string]func()
	scopes  []*berth.Scope
	log     bytes.Buffer
	slept   []time.Duration
	onSleep map[int]string // a command to run during the nth sleep
	cancel  context.CancelFunc
}

type metalDevice struct{ *virtual.Device }

func (metalDevice) Info() driver.Info {
	return driver.Info{Kind: driver.MPS, Name: "Virtual Metal device", UUID: "virtual-mps", Simulated: true}
}

func newScript(t *testing.T, d *datadriven.TestData) *script {
	s := &script{
		rig: rig{t: t}, pos: d.Pos,
		tensors: map[string]*berth.Tensor{}, marks: map[string][]byte{}, buffers: map[string]*berth.Buffer{},
		vacate: map[string]func(){}, onSleep: map[int]string{},
	}
	var count int
	var devices []driver.Device
	d.ScanArgs(t, "gpus", &count)
	for i := range count {
		s.gpus = append(s.gpus, virtual.New(i, int64(100*berth.MiB)))
		devices = append(devices, s.gpus[i])
	}
	if d.HasArg("mps") {
		devices = append(devices, metalDevice{virtual.New(0, int64(100*berth.MiB))})
	}
	c := berth.DefaultConfig()
	c.Platform, c.LedgerDir = platform.Of(devices...), t.TempDir()
	c.Logger = slog.New(slog.NewTextHandler(&s.log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	c.Sleep = func(ctx context.Context, wait time.Duration) error {
		s.slept = append(s.slept, wait)
		if line, ok := s.onSleep[len(s.slept)]; ok {
			delete(s.onSleep, len(s.slept))
			s.run(line)
		}
		return ctx.Err()
	}
	var err error
	s.m, err = berth.New(c)
	s.ok(err)
	return s
}

func (s *script) finish() {
	for _, b := range s.buffers {
		s.ok(b.Release())
	}
	for _, x := range s.tensors {
		x.Unpin()
	}
	s.checkContents()
	s.ok(berth.Free(s.tensors))
	for _, scope := range slices.Backward(s.scopes) {
		s.ok(scope.Close())
	}
	if live := s.m.Live(); len(live) > 0 {
		s.t.Errorf("%s: still live: %+v", s.pos, live)
	}
	s.ok(s.m.Close())
	for i, gpu := range s.gpus {
		if left := gpu.Usage(); left != (virtual.Usage{}) {
			s.t.Errorf("%s: cuda:%d still has %+v", s.pos, i, left)
		}
	}
}

var errInjected = errors.New("injected failure")

// run returns a command's result, or the kind of its error.
func (s *script) run(line string) string {
	var args []string
	options := map[string]string{}
	for _, word := range strings.Fields(line) {
		if key, value, ok := strings.Cut(word, "="); ok {
			options[key] = value
		} else {
			args = append(args, word)
		}
	}
	result, err := s.do(args[0], args[1:], options)
	if err == nil {
		return result
	}
	if !strings.HasPrefix(err.Error(), "berth: ") {
		s.t.Errorf("%s: the error %q does not name the package", s.pos, err)
	}
	var kinds []string
	for name, kind := range map[string]error{
		"ErrFreed": berth.ErrFreed, "ErrBorrowed": berth.ErrBorrowed, "ErrPinned": berth.ErrPinned,
		"ErrNoTensors": berth.ErrNoTensors, "ErrUnavailable": berth.ErrUnavailable, "ErrClosed": berth.ErrClosed,
		"ErrOutOfMemory": berth.ErrOutOfMemory, "cancelled": context.Canceled, "injected": errInjected,
	} {
		if errors.Is(err, kind) {
			kinds = append(kinds, name)
		}
	}
	if slices.Sort(kinds); len(kinds) == 0 {
		kinds = []string{"refused"}
	}
	if result != "" {
		kinds = append(kinds, result)
	}
	return strings.Join(kinds, ", ")
}

func (s *script) do(command string, args []string, options map[string]string) (string, error) {
	switch command {
	// The machine around the Manager.
	case "occupy": // DEVICE SIZE
		s.vacate[args[0]] = s.gpus[s.device(args[0]).Index()].Occupy(int64(s.size(args[1])))
	case "vacate": // DEVICE
		s.vacate[args[0]]()
	case "fail": // DEVICE CALLS
		s.gpus[s.device(args[0]).Index()].FailAfter(s.number(args[1]), errInjected)
	case "on-sleep": // N COMMAND...
		s.onSleep[s.number(args[0])] = strings.Join(args[1:], " ")
	case "cancel": // the move in progress
		s.cancel()

	// Tensors. A new one belongs to the innermost scope if DEVICE is "scope".
	case "make": // NAME DEVICE SIZE
		return "", s.make(args[0], args[1], s.size(args[2]))
	case "view": // NAME OF
		view, err := s.tensors[args[1]].Reshape(1, s.tensors[args[1]].NumElements())
		s.tensors[args[0]] = view
		return "", err
	case "pin":
		s.tensors[args[0]].Pin()
	case "unpin":
		s.tensors[args[0]].Unpin()
	case "borrow":
		b, err := s.tensors[args[0]].Borrow()
		if err == nil {
			s.buffers[args[0]] = b
		}
		return "", err
	case "release":
		defer delete(s.buffers, args[0])
		return "", s.buffers[args[0]].Release()
	case "where":
		return s.where(), nil
	case "device-of":
		return shown(berth.DeviceOf(s.operands(args)))
	case "to-arrays":
		arrays, err := berth.ToArrays[[]any](s.operands(args))
		return describeAll(arrays), err
	case "from-arrays": // DEVICE NAME...
		copies, err := berth.FromArrays[[]any](s.handle(s.device(args[0])), s.operands(args[1:]))
		return describeAll(copies), errors.Join(err, berth.Free(copies))

	case "send", "place", "find": // NAME... device= bytes= disperse= require-gpu= count-calls=
		return s.move(command, args, options)
	case "free", "cleanup", "open", "close", "track", "keep", "scope-cleanup", "managed":
		return s.cleanUp(command, args, options)
	case "stats", "empty-cache", "expandable", "limit", "name":
		return s.onHandle(command, s.handle(s.device(args[0])), args[1:])
	default:
		return s.onManager(command, args, options)
	}
	return "", nil
}

func (s *script) onManager(command string, args []string, options map[string]string) (string, error) {
	var flags []berth.SelectOption
	if options["auto"] != "" {
		flags = append(flags, berth.AllowAuto)
	}
	if options["skip-mps"] != "" {
		flags = append(flags, berth.SkipMPS)
	}
	switch command {
	case "devices":
		return fmt.Sprint(s.m.Devices()), nil
	case "select":
		return s.m.Select(flags...).String(), nil
	case "ensure":
		return shown(s.m.Ensure(strings.Join(args, " "), flags...))
	case "available":
		return fmt.Sprint(s.m.Available(berth.Kind(args[0]))), s.m.Probe(berth.Kind(args[0]))
	case "current":
		d := s.m.Current()
		return fmt.Sprintf("kind %s, index %d", d.Kind(), d.Index()), nil
	case "set-current":
		return "", s.m.SetCurrent(s.device(args[0]))
	case "backend":
		return s.m.CollectiveBackend()
	case "config":
		return "", s.setConfig(options)
	case "log", "log-memory": // MESSAGE DEVICE...
		s.log.Reset()
		if command == "log" {
			s.m.Log(args[0])
		} else {
			s.m.LogMemory(args[0], s.devices(args[1:])...)
		}
		return s.logged("level", "device"), nil
	case "mentions": // WORD...: whether the last command's log has each
		return fmt.Sprint(!slices.ContainsFunc(args, func(word string) bool { return !strings.Contains(s.log.String(), word) })), nil
	case "close-manager":
		return "", s.m.Close()
	}
	s.t.Fatalf("%s: no command %q", s.pos, command)
	return "", nil
}

func (s *script) setConfig(options map[string]string) (err error) {
	c := s.m.Config()
	for key, value := range options {
		switch key {
		case "devices":
			c.Devices = s.devices(strings.Split(value, ","))
		case "headroom":
			c.Headroom, err = strconv.ParseFloat(value, 64)
		case "retries":
			c.Retries = s.number(value)
		case "wait":
			c.RetryWait, err = time.ParseDuration(value)
		case "level":
			err = c.LogLevel.UnmarshalText([]byte(value))
		case "spill":
			c.Spill = true
		default:
			s.t.Fatalf("%s: no setting %q", s.pos, key)
		}
		s.ok(err)
	}
	return s.m.SetConfig(c)
}

func (s *script) onHandle(command string, h *berth.Handle, args []string) (string, error) {
	switch command {
	case "empty-cache":
		return "", h.EmptyCache()
	case "expandable":
		return "", h.SetExpandableSegments(args[0] == "on")
	case "limit":
		return "", h.SetLimit(s.size(args[0]))
	case "name":
		return fmt.Sprintf("%v, simulated %v", h.Device(), h.Info().Simulated), nil
	}
	// How much is cached is the pool's business; whether any is, is not.
	stats := h.Stats()
	result := fmt.Sprintf("live %d", stats.Live/berth.MiB)
	if stats.Spilled > 0 {
		result += fmt.Sprintf(", spilled %d", stats.Spilled/berth.MiB)
	}
	if stats.Live == 0 && stats.Reserved > 0 {
		result += ", some cached"
	}
	return result, nil
}

func (s *script) cleanUp(command string, args []string, options map[string]string) (string, error) {
	switch command {
	case "free":
		return "", berth.Free(s.operands(args)...)
	case "cleanup":
		return summary(berth.Cleanup(s.operands(args)...))
	case "open": // DEVICE, or "scope" to nest
		s.scopes = append(s.scopes, berth.NewScope(s.allocator(args[0])))
		return "", nil
	case "managed": // DEVICE SIZE panic=
		h, cached := s.handle(s.device(args[0])), berth.Size(-1)
		result, err := "", error(nil)
		func() {
			defer func() { result = fmt.Sprintf("reserved %d at the start, panic %v", cached, recover()) }()
			err = h.WithEmptyCache(func(scope *berth.Scope) error {
				cached = h.Stats().Reserved
				_, err := scope.Empty(berth.Uint8, int(s.size(args[1])))
				if options["panic"] != "" {
					panic(options["panic"])
				}
				return err
			})
		}()
		return result, err
	}
	top := s.scopes[len(s.scopes)-1]
	switch command {
	case "track": // LABEL NAME..., as a map
		group := map[string]*berth.Tensor{}
		for _, name := range args[1:] {
			group[name] = s.tensors[name]
		}
		return "", top.Track(args[0], group)
	case "keep":
		return "", top.Keep(s.operands(args))
	case "scope-cleanup": // EXCLUSION...
		return summary(top.Cleanup(args...))
	}
	s.scopes = s.scopes[:len(s.scopes)-1]
	return "", top.Close()
}

// move reports the device chosen, the tensors that changed device, the waits, and
// whether there was a warning.
func (s *script) move(command string, args []string, options map[string]string) (string, error) {
	r := berth.Request{Disperse: options["disperse"] != "", RequireGPU: options["require-gpu"] != ""}
	if name := options["device"]; name != "" {
		r.Device = s.device(name)
	}
	if size := options["bytes"]; size != "" {
		r.Bytes = s.size(size)
	}
	var ctx context.Context
	ctx, s.cancel = context.WithCancel(s.t.Context())
	defer s.cancel()
	if options["cancelled"] != "" {
		s.cancel()
	}
	before, calls := s.homes(), s.driverCalls()
	s.slept = nil
	s.log.Reset()

	var d berth.Device
	var err error
	switch command {
	case "send":
		d, err = s.m.Send(ctx, s.operands(args), r)
	case "place":
		d, err = s.m.Place(ctx, s.operands(args), r)
	default:
		d, err = s.m.FindDevice(ctx, r)
	}

	var facts, moved []string
	if err == nil {
		facts = append(facts, d.String())
	}
	for name, home := range s.homes() {
		if was, ok := before[name]; ok && home != was {
			moved = append(moved, name)
		}
		if err == nil && slices.Contains(args, name) && home != d {
			s.t.Errorf("%s: %s is on %v, not on %v", s.pos, name, home, d)
		}
	}
	if slices.Sort(moved); len(moved) > 0 {
		facts = append(facts, "moved "+strings.Join(moved, " "))
	}
	if len(s.slept) > 0 {
		facts = append(facts, fmt.Sprintf("slept %d x %v", len(s.slept), s.slept[0]))
	}
	if strings.Contains(s.log.String(), "level=WARN") {
		facts = append(facts, "warned")
	}
	if options["count-calls"] != "" {
		facts = append(facts, fmt.Sprintf("%d driver calls", s.driverCalls()-calls))
	}
	return strings.Join(facts, ", "), err
}

const markSize = 4096

func (s *script) make(name, where string, size berth.Size) error {
	x, err := s.allocator(where).Empty(berth.Uint8, int(size))
	if err != nil {
		return err
	}
	s.tensors[name], s.marks[name] = x, bytes.Repeat([]byte(name), markSize)[:markSize]
	return s.atEnds(x, func(end *berth.Tensor) error {
		_, err := end.ReadFrom(bytes.NewReader(s.marks[name]))
		return err
	})
}

func (s *script) atEnds(x *berth.Tensor, fn func(end *berth.Tensor) error) error {
	for _, from := range []int{0, x.NumElements() - markSize} {
		end, err := x.Rows(from, from+markSize)
		if err == nil {
			err = errors.Join(fn(end), end.Free())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *script) checkContents() {
	for name, mark := range s.marks {
		err := s.atEnds(s.tensors[name], func(end *berth.Tensor) error {
			got, err := berth.Values[uint8](end)
			if err == nil && !bytes.Equal(got, mark) {
				err = errors.New("wrong bytes")
			}
			return err
		})
		if err != nil && !errors.Is(err, berth.ErrFreed) && !errors.Is(err, berth.ErrClosed) {
			s.t.Errorf("%s: %s: %v", s.pos, name, err)
		}
	}
}

// homes returns the device of each tensor that is not freed.
func (s *script) homes() map[string]berth.Device {
	homes := map[string]berth.Device{}
	for name, x := range s.tensors {
		if d, err := berth.DeviceOf(x); err == nil {
			homes[name] = d
		}
	}
	return homes
}

func (s *script) where() string {
	homes, all := s.homes(), []string{}
	for _, name := range slices.Sorted(maps.Keys(s.tensors)) {
		if d, ok := homes[name]; ok {
			all = append(all, name+" on "+d.String())
		} else {
			all = append(all, name+" freed")
		}
	}
	return strings.Join(all, ", ")
}

func (s *script) driverCalls() (n int64) {
	for _, gpu := range s.gpus {
		n += gpu.Calls()
	}
	return n
}

// logged returns the chosen attributes of every record in the log.
func (s *script) logged(keys ...string) string {
	var kept []string
	for word := range strings.FieldsSeq(s.log.String()) {
		if key, value, _ := strings.Cut(word, "="); slices.Contains(keys, key) {
			kept = append(kept, value)
		}
	}
	return strings.Join(kept, " ")
}

// operands returns the named tensors. Any other word stands for itself.
func (s *script) operands(names []string) (all []any) {
	for _, name := range names {
		if x := s.tensors[name]; x != nil {
			all = append(all, x)
		} else {
			all = append(all, name)
		}
	}
	return all
}

func (s *script) allocator(where string) berth.Allocator {
	if where == "scope" {
		return s.scopes[len(s.scopes)-1]
	}
	return s.handle(s.device(where))
}

func (s *script) device(name string) berth.Device {
	d, err := berth.ParseDevice(name)
	s.ok(err)
	return d
}

func (s *script) devices(names []string) (all []berth.Device) {
	for _, name := range names {
		all = append(all, s.device(name))
	}
	return all
}

func (s *script) number(text string) int {
	n, err := strconv.Atoi(text)
	s.ok(err)
	return n
}

func (s *script) size(mib string) berth.Size { return berth.Size(s.number(mib)) * berth.MiB }

func shown(d berth.Device, err error) (string, error) {
	if err != nil {
		return "", err
	}
	return d.String(), nil
}

func summary(r berth.Report, err error) (string, error) {
	if err != nil {
		return "", err
	}
	result := fmt.Sprintf("%d freed, %d MiB", len(r.Freed), r.Bytes/berth.MiB)
	for _, info := range r.Freed {
		result = strings.TrimSpace(result + " " + info.Name)
	}
	if len(r.Excluded) > 0 {
		result += ", excluded " + strings.Join(r.Excluded, " ")
	}
	return result, nil
}

func describeAll(values []any) string {
	var all []string
	for _, v := range values {
		switch v := v.(type) {
		case berth.Array:
			all = append(all, fmt.Sprintf("array %q", v.Data[:2]))
		case *berth.Tensor:
			all = append(all, "tensor on "+v.Device().String())
		default:
			all = append(all, fmt.Sprint(v))
		}
	}
	return strings.Join(all, ", ")
}
