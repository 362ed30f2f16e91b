// Package jobs is one user's record of jobs: what was asked for, and what came of it.
//
// The store is a private folder that outlives reboots and may be shared between machines:
//
//	journal/DAY/BOOT   the jobs submitted on one day, as one running kernel has changed them
//	env/KEY            the environment of jobs that may still run
//	logs/ID.log        a detached job's output
//	logs/ID.N          the lock that lets attempt N run only once
//	alive/NAME         the presence of a wrapper or a dispatcher
//	history/KEY        the latest runs of one command
//	jobs/ID/           a job in version 1 of the format
//
// The journal is the only truth about jobs. A [View] reads it, and changes it without a
// lock. That a job is blocked or lost, or held because its machine has restarted, is never
// stored, but worked out by whoever looks.
//
// The files of this package:
//
//	job, outcome, site            a job, how an attempt ended, and where it runs
//	encoding, journal, version1   the stored format, its files, and the first release's
//	view, lean                    the journal folded into jobs; the dispatcher's small view
//	presence, judge               which processes live, and the states that follow from that
//	environment, log, history     the other folders; log also has the attempts' locks
//	prune                         deleting what has expired
package jobs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// The folders of a store.
const (
	journalFolder     = "journal"
	environmentFolder = "env"
	logFolder         = "logs"
	presenceFolder    = "alive"
	historyFolder     = "history"
	version1Folder    = "jobs"
)

// A Store is one user's folder of jobs.
type Store struct{ dir string }

// StoreAt returns the store in dir, which need not exist yet.
func StoreAt(dir string) Store { return Store{dir} }

// DefaultStore returns the store under $XDG_STATE_HOME, or else ~/.local/state.
func DefaultStore() (Store, error) {
	base := os.Getenv("XDG_STATE_HOME")
	if !filepath.IsAbs(base) { // the XDG specification calls a relative path invalid
		home, err := os.UserHomeDir()
		if err != nil || !filepath.IsAbs(home) {
			return Store{}, errors.New("there is nowhere to keep jobs; set HOME, or XDG_STATE_HOME to an absolute path")
		}
		base = filepath.Join(home, ".local", "state")
	}
	s := Store{filepath.Join(base, "berth")}
	if os.Geteuid() == 0 && belongsToAUser(s.dir) {
		// As after sudo -E. Root would run that user's jobs, and leave files that the user cannot open.
		return Store{}, fmt.Errorf("%s is another user's; as root, set HOME or XDG_STATE_HOME to a folder of root's", s.dir)
	}
	return s, nil
}

// belongsToAUser reports whether path, or else the nearest folder above it that exists,
// has an owner other than root.
func belongsToAUser(path string) bool {
	const nobody = 65534 // root, on an NFS server that does not trust it
	var stat syscall.Stat_t
	for syscall.Stat(path, &stat) != nil && path != "/" {
		path = filepath.Dir(path)
	}
	return stat.Uid != 0 && stat.Uid != nobody
}

// Dir returns the store's folder.
func (s Store) Dir() string { return s.dir }

func (s Store) path(names ...string) string { return filepath.Join(s.dir, filepath.Join(names...)) }

// createPrivate opens a file that only its owner can read, and makes it and its folders if need be.
func createPrivate(path string, flags int) (*os.File, error) {
	file, err := os.OpenFile(path, flags|os.O_CREATE, 0o600)
	if !os.IsNotExist(err) {
		return file, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(path, flags|os.O_CREATE, 0o600)
}

// IsFull reports whether err comes from a full disk or quota.
func IsFull(err error) bool { return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) }
