package proc

import (
	"slices"
	"time"
)

// HasVariable reports whether a process started with the entry NAME=value in its environment.
func HasVariable(pid int, entry string) bool { return slices.Contains(environment(pid), entry) }

// WithVariable returns the live processes whose environment had the entry NAME=value when they
// started, oldest first. Only the caller's own can be seen, unless it is root.
func WithVariable(entry string) []Info {
	var found []Info
	for _, pid := range all() {
		if !HasVariable(pid, entry) {
			continue
		}
		if p, ok := Stat(pid); ok && !p.Zombie {
			found = append(found, p)
		}
	}
	slices.SortFunc(found, CompareAge)
	return found
}

// forkTime is how long after its parent's [Now] a command is looked for, where its environment
// cannot be read.
const forkTime = 2 * time.Second

// FindCommand looks for the command that a process of the user uid was about to start at the
// time since, a value of [Now], with the entry NAME=value in its environment. It serves when the
// parent died before it could record the command's pid.
//
// The answer is certain if the environment can be read. If it cannot, the answer is any process
// of that user which started at that moment: good enough to keep room for, but never to signal.
func FindCommand(uid int, since uint64, entry string) (command Info, certain, found bool) {
	for _, p := range WithVariable(entry) {
		if owner, ok := Owner(p.PID); ok && owner == uid && p.Start >= since {
			return p, true, true
		}
	}
	until := since + uint64(forkTime/startUnit)
	for _, pid := range all() {
		p, ok := Stat(pid)
		if !ok || p.Zombie || p.Start < since || p.Start > until || isKernelThread(p) {
			continue
		}
		if owner, ok := Owner(pid); ok && owner == uid && environment(pid) == nil {
			return p, false, true
		}
	}
	return Info{}, false, false
}

// isKernelThread reports whether p is one of Linux's own, which are root's and have no environment.
func isKernelThread(p Info) bool {
	const kthreadd = 2
	return p.Parent == kthreadd && OnHost()
}
