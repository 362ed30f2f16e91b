package jobs

import (
	"os"
	"slices"
	"time"
)

// Keep is how long a job is remembered after its end.
const Keep = 30 * 24 * time.Hour

const pruneEvery = 24 * time.Hour

func (j *Job) hasExpired(now time.Time) bool { return j.endedBefore(now.Add(-Keep)) }

func (j *Job) endedBefore(t time.Time) bool { return j.At.Before(t) && j.State.Over() }

// Prune deletes what belongs to expired jobs. It looks at most once a day, and reads only
// the days that are old enough to hold any. What it fails to delete is left for the next time.
func (s Store) Prune(now time.Time) {
	stamp := s.path(".pruned")
	if info, err := os.Stat(stamp); err == nil && now.Sub(info.ModTime()).Abs() < pruneEvery {
		return
	}
	file, err := os.OpenFile(stamp, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return
	}
	_ = file.Close()
	_ = os.Chtimes(stamp, now, now)

	days, _ := s.days()
	for _, day := range days {
		if day <= dayOf(now.Add(-Keep)) {
			s.pruneDay(day, now)
		}
	}
	for _, j := range s.version1Jobs() {
		if j.hasExpired(now) {
			for _, name := range []string{"log", "state", ""} {
				_ = os.Remove(s.path(version1Folder, j.ID, name))
			}
		}
	}
	s.removeOld(historyFolder, now)
	s.removeOld(presenceFolder, now)
	s.pruneEnvironments(now)
}

func (s Store) pruneDay(day string, now time.Time) {
	v := s.newView()
	journals, err := s.journalsOf([]string{day})
	if err != nil || v.readJournals(journals) != nil {
		return
	}
	leases := leaseFinder{}
	kept := false
	for _, j := range v.order {
		if j.hasWrapper() && !v.isAlive(j, leases) {
			v.markLost(j)
		}
		// A day's margin, so that no retry can have begun on what is deleted here.
		if !j.hasExpired(now.Add(-pruneEvery)) {
			kept = true
			continue
		}
		_ = os.Remove(s.LogPath(j))
		for attempt := range j.Attempts {
			_ = os.Remove(s.attemptPath(j.ID, attempt+1))
		}
	}
	// Hidden first: with only some of its files, a day would tell of states that are past.
	hidden := s.path(journalFolder, ".expired")
	if !kept && os.RemoveAll(hidden) == nil && os.Rename(s.path(journalFolder, day), hidden) == nil {
		_ = os.RemoveAll(hidden)
	}
}

// pruneEnvironments deletes those of expired jobs, and of submissions that were never stored.
func (s Store) pruneEnvironments(now time.Time) {
	old := s.olderThan(environmentFolder, now.Add(-pruneEvery))
	if len(old) == 0 {
		return
	}
	v, err := s.Load()
	if err != nil {
		return
	}
	kept := map[string]bool{}
	for _, j := range v.order {
		if !j.hasExpired(now) {
			kept[j.Environment] = true
		}
	}
	for _, key := range old {
		if !kept[key] {
			s.DropEnvironment(key)
		}
	}
}

func (s Store) removeOld(folder string, now time.Time) {
	for _, name := range s.olderThan(folder, now.Add(-Keep)) {
		_ = os.Remove(s.path(folder, name))
	}
}

// olderThan lists the files in a folder that last changed before t.
func (s Store) olderThan(folder string, t time.Time) []string {
	names, _ := s.names(folder)
	return slices.DeleteFunc(names, func(name string) bool {
		info, err := os.Stat(s.path(folder, name))
		return err != nil || !info.ModTime().Before(t)
	})
}
