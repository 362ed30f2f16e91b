package run

// Why an attempt ended, and what to ask for next time. The peak of a job that failed is only
// what it reached before it failed, so no advice after a failure is for less than it had. The
// words "out of memory" are used only on the job's own word, the driver's or the kernel's.

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/oom"
	"github.com/berth/berth/internal/queue/sizing"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/system/users"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

// The evidence is all that is known of an attempt that has ended.
type evidence struct {
	status  int
	signal  syscall.Signal
	stopped jobs.Cause // why berth ended it, other than for its memory

	onHost bool  // its claim was of host memory
	auto   bool  // berth chose the claim
	asked  int64 // its first claim
	claim  int64 // its last; 0 for whole GPUs or no claim
	most   int64 // the largest claim that is worth making
	card   int64 // the size of the largest device that it had
	unseen int64 // what a claim must hold beyond the peak

	sampled, unknown bool // as in watch
	peak             int64
	peakDevice       string // "" if it had only one
	leftovers        bool   // it left processes, so the peak may be yet to come

	// These are gathered only after a failure.
	over         *ledger.OverClaimError
	output       []byte // the end of its standard error, if that can be read
	refused      int64  // what it would have held had the driver's limit not refused
	intruders    []ledger.Intruder
	kernelKilled bool
}

// A verdict is what the evidence shows.
type verdict struct {
	cause    jobs.Cause
	need     int64    // as in [jobs.Outcome]
	warnings []string // on the failure
	summary  string   // of its memory, for the last line
}

func (e *evidence) judge() verdict {
	if e.over != nil {
		return e.judgeOverClaim()
	}
	ending := result{jobs.Outcome{Status: e.status}, e.signal}
	v := verdict{cause: cmp.Or(e.stopped, plainCause(ending)), summary: e.peakWords()}
	if v.cause == "" {
		peakIsKnown := e.peak > 0 && !e.leftovers
		if !e.auto && (peakIsKnown || e.passedClaim()) {
			v.summary += e.adviceWords(sizing.Advice(e.peak + e.unseen))
		}
		return v
	}
	if shortage, found := e.shortage(); found {
		return e.judgeShortage(shortage)
	}
	if len(e.intruders) > 0 && e.endedByItself() {
		v.warnings = append(v.warnings, "the job may have failed because "+intruderWords(e.intruders))
	}
	if e.passedClaim() { // which may be why it failed, though it has not said so where berth can read
		advice := sizing.Advice(e.peak + e.unseen)
		v.summary += e.adviceWords(advice)
		v.need = min(advice, e.most)
	}
	return v
}

func (e *evidence) passedClaim() bool { return e.asked > 0 && e.peak > e.asked }

// endedByItself reports whether the job exited or crashed, and was not told to end.
func (e *evidence) endedByItself() bool {
	crashes := []syscall.Signal{0, syscall.SIGABRT, syscall.SIGSEGV, syscall.SIGBUS}
	interrupted := e.status == 128+int(syscall.SIGINT) || e.status == 128+int(syscall.SIGTERM)
	return e.stopped == "" && !interrupted && slices.Contains(crashes, e.signal)
}

// shortage returns the out-of-memory error that ended a failed job, if one did.
func (e *evidence) shortage() (oom.Report, bool) {
	// A shell gives 137 for a child that was killed, and launchers name the signal.
	killed := e.status == 128+int(syscall.SIGKILL) || regexp.MustCompile(`SIGKILL|\bKilled\b`).Match(e.output)
	if e.stopped == "" && killed && e.kernelKilled {
		return oom.Report{Host: true}, true
	}
	if !e.endedByItself() {
		return oom.Report{}, false
	}
	if report, found := oom.Find(e.output); found {
		return report, true
	}
	return oom.Report{}, e.refused > 0 && !oom.HasException(e.output)
}

func (e *evidence) judgeShortage(shortage oom.Report) verdict {
	v := verdict{cause: jobs.CauseOutOfMemory, need: e.claim, summary: e.peakWords()}
	const ranOut = "the job ran out of memory"
	wanted := max(e.peak+shortage.Asked, e.refused)
	switch {
	case shortage.Host && !e.onHost:
		v.warnings = []string{ranOut + " on the host, which --mem does not cover; claim host memory with --ram"}
	case !shortage.Host && e.onHost:
		v.warnings = []string{ranOut + " on a GPU, but it was given none"}
	case len(e.intruders) > 0 && (e.claim == 0 || wanted <= e.claim) && e.refused == 0:
		v.warnings = []string{ranOut + " within its claim, because " + intruderWords(e.intruders)}
		if e.auto && e.claim > 0 { // a little more each time, so that its reruns come to an end
			v.need = e.withinReach(sizing.WithMargin(e.claim))
		}
	case e.claim == 0 && !e.onHost && e.card < e.most:
		v.warnings = []string{ranOut + " with a whole GPU to itself, but the machine has a larger one"}
		v.need = min(sizing.Raise(e.card, wanted), e.most)
		v.summary += e.adviceWords(v.need)
	case e.claim == 0 && !e.onHost:
		v.warnings = []string{ranOut + " with a whole GPU to itself; it needs a larger GPU, or to use less"}
	default:
		v.warnings = []string{ranOut}
		more := sizing.Raise(max(e.claim, e.asked, e.peak), wanted+e.unseen)
		v.need = e.withinReach(more)
		v.summary += e.adviceWords(more)
	}
	if e.kernelKilled && shortage.Host {
		v.warnings[0] = "the kernel killed a process: " + v.warnings[0]
	}
	return v
}

func (e *evidence) judgeOverClaim() verdict {
	over := e.over
	v := verdict{cause: jobs.CauseOverClaim, need: e.claim, summary: e.peakWords()}
	remedy := "ask for --ram " + sizing.Flag(sizing.Advice(over.Used)) + " or more"
	if e.onHost || !over.Device.Host {
		v.need = e.withinReach(sizing.Raise(max(e.claim, e.asked), e.peak+e.unseen))
		advice := sizing.Advice(max(e.peak+e.unseen, e.asked))
		remedy = "ask for --mem " + sizing.Flag(advice) + " or more"
		if advice > e.most {
			remedy = "it needs nearly all of the device"
		}
		v.summary += e.adviceWords(advice)
	}
	var victims []string
	for _, victim := range over.Victims {
		victims = append(victims, jobWords(victim))
	}
	v.warnings = []string{fmt.Sprintf("ended the job: it took %s on %s, past its claim of %s, and that room is promised to %s; %s",
		size.Format(over.Used), over.Device.Name, size.Format(over.Claim), listWords(victims), remedy)}
	return v
}

// withinReach turns a claim that is too large into a whole GPU, or the most of the host.
func (e *evidence) withinReach(claim int64) int64 {
	switch {
	case claim <= e.most:
		return claim
	case e.onHost:
		return max(e.most, e.claim)
	}
	return 0
}

func (e *evidence) peakWords() string {
	switch {
	case !e.sampled:
		return "too short to sample its memory"
	case e.peak == 0 && e.unknown:
		return "no memory was seen to be its own"
	case e.peak == 0:
		return "no memory in use when sampled"
	}
	words := "sampled peak " + size.Format(e.peak)
	if e.asked > 0 {
		words += " of " + size.Format(e.asked)
	}
	if e.peakDevice != "" {
		words += " on " + e.peakDevice
	}
	return words
}

func (e *evidence) adviceWords(claim int64) string {
	switch {
	case claim <= e.most:
		return "; next time try --mem " + sizing.Flag(claim)
	case e.onHost:
		return "; it needs nearly all of the host's memory"
	}
	return "; it needs nearly all of the device, so leave out --mem"
}

func intruderWords(intruders []ledger.Intruder) string {
	var parts []string
	for _, in := range intruders {
		how := "past its own claim"
		if in.ID == "" {
			how = "outside the queue"
		}
		parts = append(parts, fmt.Sprintf("%s (%s %s)", jobWords(in.Job), size.Format(in.Excess), how))
	}
	return "its room on " + intruders[0].Device.Name + " was taken by " + listWords(parts)
}

// jobWords names a job or an outside process as berth top does.
func jobWords(j ledger.Job) string {
	words := "job " + j.ID
	switch {
	case j.ID == "" && j.PID == 0:
		return "a process that cannot be seen"
	case j.ID == "":
		words = "process " + strconv.Itoa(j.PID)
	}
	if j.Name != "" {
		words += " " + strconv.Quote(j.Name)
	}
	if j.UID < 0 {
		return words
	}
	return words + " of user " + users.Name(j.UID)
}

// listWords joins the first few parts, and counts the rest.
func listWords(parts []string) string {
	const shown = 3
	if len(parts) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(parts[:shown], ", "), len(parts)-shown)
	}
	return strings.Join(parts, " and ")
}

func leftoverWords(leftovers []proc.Info, claims bool, id string) string {
	var names []string
	for _, p := range leftovers {
		names = append(names, fmt.Sprintf("%d (%s)", p.PID, p.Name))
	}
	words := fmt.Sprintf("the command has ended, and left %s running: %s", text.Count(len(names), "process"), listWords(names))
	if claims {
		words += "; the claim stays for a minute, and then while a GPU is in use; 'berth cancel " + id + "' ends it"
	}
	return words
}
