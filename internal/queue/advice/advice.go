// Package advice says why an attempt of a job ended, and what to ask for next time. It is a pure
// function of the evidence, but for the names of users.
//
// The peak of a job that failed is only what it reached before it failed, so no advice after a
// failure is for less than it had. The words "out of memory" are used only on the job's own word,
// the driver's or the kernel's.
package advice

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

// Evidence is all that is known of an attempt that has ended.
type Evidence struct {
	Status  int
	Signal  syscall.Signal
	Stopped jobs.Cause // why berth ended it, other than for its memory

	OnHost bool  // its claim was of host memory
	Auto   bool  // berth chose the claim
	Again  bool  // its claim had already been raised after a failure
	Asked  int64 // its first claim
	Claim  int64 // its last; 0 for whole GPUs or no claim
	Most   int64 // the largest claim that is worth making
	Card   int64 // the size of the largest device that it had
	Unseen int64 // what a claim must hold beyond the peak

	Sampled    bool
	Unknown    bool // the last sample could not tell its memory from that of others
	Peak       int64
	PeakDevice string // "" if it had only one
	Leftovers  bool   // it left processes, so the peak may be yet to come

	// These are gathered only after a failure.
	Over         *ledger.OverClaimError
	Output       []byte // the end of its standard error, if that can be read
	Refused      int64  // what it would have held had the driver's limit not refused
	Intruders    []ledger.Intruder
	KernelKilled bool
}

// A Verdict is what the evidence shows.
type Verdict struct {
	Cause    jobs.Cause
	Need     int64    // as in [jobs.Outcome]
	Warnings []string // on the failure
	Summary  string   // of its memory, for the last line
}

// Judge weighs the evidence.
func (e *Evidence) Judge() Verdict {
	if e.Over != nil {
		return e.judgeOverClaim()
	}
	v := Verdict{Cause: cmp.Or(e.Stopped, PlainCause(e.Status, e.Signal)), Summary: e.peakWords()}
	if v.Cause == "" {
		peakIsKnown := e.Peak > 0 && !e.Leftovers
		if !e.Auto && (peakIsKnown || e.passedClaim()) {
			v.Summary += e.adviceWords(sizing.Advice(e.Peak + e.Unseen))
		}
		return v
	}
	if shortage, found := e.shortage(); found {
		return e.judgeShortage(shortage)
	}
	if len(e.Intruders) > 0 && e.endedByItself() {
		v.Warnings = append(v.Warnings, "the job may have failed because "+intruderWords(e.Intruders))
	}
	if e.passedClaim() { // which may be why it failed, though it has not said so where berth can read
		advised := sizing.Advice(e.Peak + e.Unseen)
		v.Summary += e.adviceWords(advised)
		v.Need = min(advised, e.Most)
	}
	return v
}

// PlainCause returns the cause of an end of which only the status is known, and the signal or 0.
func PlainCause(status int, by syscall.Signal) jobs.Cause {
	switch {
	case by != 0:
		return jobs.CauseSignal
	case status != 0:
		return jobs.CauseExit
	}
	return ""
}

func (e *Evidence) passedClaim() bool { return e.Asked > 0 && e.Peak > e.Asked }

// endedByItself reports whether the job exited or crashed, and was not told to end.
func (e *Evidence) endedByItself() bool {
	crashes := []syscall.Signal{0, syscall.SIGABRT, syscall.SIGSEGV, syscall.SIGBUS}
	interrupted := e.Status == 128+int(syscall.SIGINT) || e.Status == 128+int(syscall.SIGTERM)
	return e.Stopped == "" && !interrupted && slices.Contains(crashes, e.Signal)
}

// shortage returns the out-of-memory error that ended a failed job, if one did.
func (e *Evidence) shortage() (oom.Report, bool) {
	// A shell gives 137 for a child that was killed, and launchers name the signal.
	killed := e.Status == 128+int(syscall.SIGKILL) || regexp.MustCompile(`SIGKILL|\bKilled\b`).Match(e.Output)
	if e.Stopped == "" && killed && e.KernelKilled {
		return oom.Report{Host: true}, true
	}
	if !e.endedByItself() {
		return oom.Report{}, false
	}
	if report, found := oom.Find(e.Output); found {
		return report, true
	}
	return oom.Report{}, e.Refused > 0 && !oom.HasException(e.Output)
}

func (e *Evidence) judgeShortage(shortage oom.Report) Verdict {
	v := Verdict{Cause: jobs.CauseOutOfMemory, Need: e.Claim, Summary: e.peakWords()}
	const ranOut = "the job ran out of memory"
	wanted := max(e.Peak+shortage.Asked, e.Refused)
	switch {
	case shortage.Host && !e.OnHost:
		v.Warnings = []string{ranOut + " on the host, which --mem does not cover; claim host memory with --ram"}
	case !shortage.Host && e.OnHost:
		v.Warnings = []string{ranOut + " on a GPU, but it was given none"}
	case len(e.Intruders) > 0 && (e.Claim == 0 || wanted <= e.Claim) && e.Refused == 0:
		v.Warnings = []string{ranOut + " within its claim, because " + intruderWords(e.Intruders)}
		if e.Auto && e.Claim > 0 { // a little more each time, so that its reruns come to an end
			v.Need = e.withinReach(sizing.WithMargin(e.Claim))
		}
	case e.Claim == 0 && !e.OnHost && e.Card < e.Most:
		v.Warnings = []string{ranOut + " with a whole GPU to itself, but the machine has a larger one"}
		v.Need = min(sizing.Raise(e.Card, wanted), e.Most)
		v.Summary += e.adviceWords(v.Need)
	case e.Claim == 0 && !e.OnHost:
		v.Warnings = []string{ranOut + " with a whole GPU to itself; it needs a larger GPU, or to use less"}
	default:
		v.Warnings = []string{ranOut}
		more := e.raise(max(e.Claim, e.Asked, e.Peak), wanted+e.Unseen)
		v.Need = e.withinReach(more)
		v.Summary += e.adviceWords(more)
	}
	if e.KernelKilled && shortage.Host {
		v.Warnings[0] = "the kernel killed a process: " + v.Warnings[0]
	}
	return v
}

func (e *Evidence) judgeOverClaim() Verdict {
	over := e.Over
	v := Verdict{Cause: jobs.CauseOverClaim, Need: e.Claim, Summary: e.peakWords()}
	remedy := "ask for --ram " + sizing.Flag(sizing.Advice(over.Used)) + " or more"
	if e.OnHost || !over.Device.Host {
		v.Need = e.withinReach(e.raise(max(e.Claim, e.Asked), e.Peak+e.Unseen))
		advised := sizing.Advice(max(e.Peak+e.Unseen, e.Asked))
		remedy = "ask for --mem " + sizing.Flag(advised) + " or more"
		if advised > e.Most {
			remedy = "it needs nearly all of the device"
		}
		v.Summary += e.adviceWords(advised)
	}
	var victims []string
	for _, victim := range over.Victims {
		victims = append(victims, jobWords(victim))
	}
	v.Warnings = []string{fmt.Sprintf("ended the job: it took %s on %s, past its claim of %s, and that room is promised to %s; %s",
		size.Format(over.Used), over.Device.Name, size.Format(over.Claim), listWords(victims), remedy)}
	return v
}

// raise returns the claim to try next. A second failure shows that berth's guess is far off, so it doubles.
func (e *Evidence) raise(had, wanted int64) int64 {
	if e.Auto && e.Again {
		wanted = max(wanted, 2*had)
	}
	return sizing.Raise(had, wanted)
}

// withinReach turns a claim that is too large into a whole GPU, or the most of the host.
func (e *Evidence) withinReach(claim int64) int64 {
	switch {
	case claim <= e.Most:
		return claim
	case e.OnHost:
		return max(e.Most, e.Claim)
	}
	return 0
}

func (e *Evidence) peakWords() string {
	switch {
	case !e.Sampled:
		return "too short to sample its memory"
	case e.Peak == 0 && e.Unknown:
		return "no memory was seen to be its own"
	case e.Peak == 0:
		return "no memory in use when sampled"
	}
	words := "sampled peak " + size.Format(e.Peak)
	if e.Asked > 0 {
		words += " of " + size.Format(e.Asked)
	}
	if e.PeakDevice != "" {
		words += " on " + e.PeakDevice
	}
	return words
}

func (e *Evidence) adviceWords(claim int64) string {
	switch {
	case claim <= e.Most:
		return "; next time try --mem " + sizing.Flag(claim)
	case e.OnHost:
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

// Leftovers tells of the processes that a command has left running. With claims, they keep job id's claim.
func Leftovers(leftovers []proc.Info, claims bool, id string) string {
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
