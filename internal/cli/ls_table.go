package cli

// The listing for people: one table, with remarks between its rows.

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/run"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

const (
	foldGroupAbove = 6   // jobs
	foldAlikeAbove = 20  // jobs in no group that have the same name and folder
	samplesOfState = 2   // rows for each state that needs attention, in a folded bundle
	mostOlderRows  = 30  // for jobs that are over and not folded
	mostLogEnds    = 200 // failures whose logs are read
)

// A jobTable is a table whose rows may have lines before and after them.
type jobTable struct {
	store  jobs.Store
	table  text.Table
	before map[int][]string // by row; the last entry may be past the last row
	after  map[int][]string
	logs   int // how many have been read
}

func (a *app) printListing(store jobs.Store, listed []*jobs.Job, fold bool) error {
	l := &jobTable{store: store, before: map[int][]string{}, after: map[int][]string{}}
	l.table.Header = []string{"ID", "STATE", "NAME", "ON", "MEMORY", "TIME", "COMMAND"}
	if fold {
		l.addFolded(listed)
	} else {
		for _, j := range listed {
			l.addJob(j, 1)
		}
	}
	return a.printf("%s", l.String(widthOf(a), useColor(a.out)))
}

// widthOf returns the width of the terminal that takes the results, or 0 if it is none.
func widthOf(a *app) int {
	if f, ok := a.out.(*os.File); ok && isTerminal(f) {
		width, _, _ := term.GetSize(int(f.Fd()))
		return width
	}
	return 0
}

// A bundleKey says which jobs are folded together.
type bundleKey struct{ group, name, dir string }

func bundleKeyOf(j *jobs.Job) bundleKey {
	if j.Group != "" {
		return bundleKey{group: j.Group}
	}
	return bundleKey{name: j.Name, dir: j.Dir}
}

func (l *jobTable) addFolded(listed []*jobs.Job) {
	bundles := map[bundleKey]*[]*jobs.Job{}
	bundleOf := make([]*[]*jobs.Job, len(listed))
	for i, j := range listed {
		key := bundleKeyOf(j)
		bundleOf[i] = bundles[key]
		if bundleOf[i] == nil {
			bundleOf[i] = new([]*jobs.Job)
			bundles[key] = bundleOf[i]
		}
		*bundleOf[i] = append(*bundleOf[i], j)
	}
	var single []*jobs.Job
	var folded [][]*jobs.Job
	over := 0
	for i, j := range listed {
		bundle := *bundleOf[i]
		switch {
		case len(bundle) <= foldGroupAbove || (j.Group == "" && len(bundle) <= foldAlikeAbove):
			single = append(single, j)
			if j.State.Over() {
				over++
			}
		case j == bundle[0]:
			folded = append(folded, bundle)
		}
	}
	if over > mostOlderRows {
		l.remark(fmt.Sprintf("(%s that ended earlier: 'berth ls --since 1d')", text.Count(over-mostOlderRows, "job")))
	}
	for _, j := range single {
		if j.State.Over() && over > mostOlderRows {
			over--
		} else {
			l.addJob(j, 3)
		}
	}
	for _, bundle := range folded {
		l.addBundle(bundle)
	}
}

func (l *jobTable) addBundle(bundle []*jobs.Job) {
	byState := map[jobs.State][]*jobs.Job{}
	for _, j := range bundle {
		byState[j.State] = append(byState[j.State], j)
	}
	var counts []string
	for _, state := range jobs.States {
		if n := len(byState[state]); n > 0 {
			counts = append(counts, fmt.Sprint(n, " ", state))
		}
	}
	first := bundle[0]
	title, flags := first.Name, ""
	if first.Group != "" {
		title = "group " + first.Group
		flags = " --group " + run.ShellWord(first.Group)
	}
	l.remark("")
	l.remark(fmt.Sprintf("%s: %s: %s", text.Safe(title), text.Count(len(bundle), "job"), strings.Join(counts, ", ")))
	for _, state := range []jobs.State{jobs.Running, jobs.Failed} {
		for _, j := range byState[state][:min(len(byState[state]), samplesOfState)] {
			l.addJob(j, 1)
		}
	}
	if len(byState[jobs.Failed]) > 0 {
		l.remark(fmt.Sprintf("'berth ls%s --failed' lists the failures, and 'berth retry%[1]s --failed' runs them again", flags))
	} else {
		l.remark(fmt.Sprintf("'berth ls%s' lists them", cmp.Or(flags, " --all")))
	}
}

func (l *jobTable) remark(line string) {
	row := len(l.table.Rows)
	l.before[row] = append(l.before[row], line)
}

// addJob adds a job's row, and for a failure so many of the last lines of its log.
func (l *jobTable) addJob(j *jobs.Job, logLines int) {
	const longestCommand = 300
	if j.State == jobs.Failed && l.logs < mostLogEnds {
		l.logs++
		for _, line := range logEnd(l.store, j, logLines) {
			l.after[len(l.table.Rows)] = append(l.after[len(l.table.Rows)], "    | "+text.Truncate(line, longestCommand))
		}
	}
	command := text.Truncate(commandText(j.Args), longestCommand)
	l.table.Add(j.ID, stateText(j), text.Truncate(j.Name, 32), whereText(j), memoryText(j), timeText(j), command)
}

// String cuts the rows and the logs' lines to width, unless that is 0.
func (l *jobTable) String(width int, bold bool) string {
	var b strings.Builder
	write := func(lines []string, cut bool) {
		for _, line := range lines {
			if cut && width > 0 {
				line = text.Truncate(line, width)
			}
			b.WriteString(line)
			b.WriteByte('\n')
		}
	}
	rows := strings.Split(strings.TrimSuffix(l.table.String(), "\n"), "\n")
	header, rows := rows[0], rows[1:]
	if len(rows) > 0 && bold {
		b.WriteString("\x1b[1m" + text.Truncate(header, cmp.Or(width, len(header))) + "\x1b[0m\n")
	} else if len(rows) > 0 {
		write([]string{header}, true)
	}
	if i := slices.Index(l.before[0], ""); i == 0 {
		l.before[0] = l.before[0][1:] // nothing stands above to be set apart from
	}
	for i := range rows {
		write(l.before[i], false)
		write(rows[i:i+1], true)
		write(l.after[i], true)
	}
	write(l.before[len(rows)], false)
	return b.String()
}

// whereText gives a job's devices, and its machine if that is not this one.
func whereText(j *jobs.Job) string {
	devices := strings.Join(j.Latest().Devices, ",")
	isElsewhere := !j.Site.OnThisMachine() || (!j.State.Over() && j.Site.OnThisKernel() && !j.Site.IsHere() && !j.IsVersion1())
	if isElsewhere {
		return strings.TrimSpace(j.Site.String() + " " + devices)
	}
	return cmp.Or(devices, "-")
}

func memoryText(j *jobs.Job) string {
	latest := j.Latest()
	claim := "-"
	if bytes := claimOf(j); bytes > 0 {
		claim = size.Format(bytes)
	} else if latest.Whole {
		claim = "whole"
	}
	switch {
	case latest.Peak == 0:
		return claim
	case claim == "-":
		return size.Format(latest.Peak)
	}
	return size.Format(latest.Peak) + " of " + claim
}

// timeText gives how long a job ran, has run or has waited.
func timeText(j *jobs.Job) string {
	var took time.Duration
	switch latest := j.Latest(); {
	case j.State == jobs.Running:
		took = time.Since(latest.Started)
	case !j.State.Over():
		took = time.Since(j.At)
	case latest.Ended.IsZero() || latest.Started.IsZero():
		return "-"
	default:
		took = latest.Ended.Sub(latest.Started)
	}
	if took < time.Second {
		return "<1s"
	}
	return text.Duration(took.Round(time.Second))
}
