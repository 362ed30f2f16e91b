package jobs

// A wrapper or a dispatcher shows that it lives by a file in the store. On its own kernel,
// other containers included, the proof is a lock on that file. Other machines may not see
// locks, so for them it touches the file twice a minute.
//
// The lock is a POSIX record lock, because that can be tested without being taken. A
// process loses it by closing any descriptor of the file, so it never opens its own again.

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

const (
	heartbeat = 30 * time.Second
	// staleAfter allows for NFS's cache of attributes, and for clocks that differ.
	staleAfter   = 5 * time.Minute
	presenceSize = 256
)

// ErrPresent is the error of a dispatcher whose site already has one.
var ErrPresent = errors.New("another process is already there")

// A Presence is what a wrapper or a dispatcher says of itself.
type Presence struct {
	Version int       `json:"version"`
	Process proc.ID   `json:"process"`
	Child   proc.ID   `json:"child,omitzero"`  // a wrapper's command
	Looked  time.Time `json:"looked,omitzero"` // a dispatcher has dealt with all that was stored before this

	site   Site
	seen   time.Time // its last heartbeat; zero if it has left
	locked bool
}

// IsAlive reports whether the process still runs.
func (p Presence) IsAlive() bool {
	if !p.site.OnThisKernel() {
		return !p.site.wasRestarted() && time.Since(p.seen) < staleAfter
	}
	_, found := proc.Find(p.Process) // for file systems that have no locks
	return p.locked || found
}

// HasLeft reports whether the process ended in good order, or never was.
func (p Presence) HasLeft() bool { return p.seen.IsZero() }

func (s Store) dispatcherPath(p Site) string {
	return s.path(presenceFolder, digest(p.Host, p.Boot, p.Scope, p.Ledger))
}

func (s Store) wrapperPath(id string, wrapper proc.ID) string {
	return s.path(presenceFolder, fmt.Sprintf("%s.%d", id, wrapper.PID))
}

// Dispatcher returns the presence of a site's dispatcher, which must not be the caller.
func (s Store) Dispatcher(p Site) Presence { return readPresence(s.dispatcherPath(p), p) }

func (s Store) wrapperPresence(j *Job) Presence {
	return readPresence(s.wrapperPath(j.ID, j.Wrapper), j.Site)
}

func readPresence(path string, site Site) Presence {
	p := Presence{site: site}
	file, err := os.Open(path)
	if err != nil {
		return p
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil {
		p.seen = info.ModTime()
	}
	lock := unix.Flock_t{Type: unix.F_RDLCK}
	p.locked = unix.FcntlFlock(file.Fd(), unix.F_GETLK, &lock) == nil && lock.Type != unix.F_UNLCK
	_ = json.NewDecoder(io.LimitReader(file, presenceSize)).Decode(&p) // it is empty on a full disk
	return p
}

// A Beacon is this process's own presence.
type Beacon struct {
	file     *os.File
	presence Presence
	stop     func()
}

// AnnounceDispatcher makes this process the dispatcher of a site, or returns [ErrPresent].
func (s Store) AnnounceDispatcher(p Site) (*Beacon, error) {
	if other := s.Dispatcher(p); other.IsAlive() && other.Process != proc.Self() {
		return nil, ErrPresent
	}
	return announce(s.dispatcherPath(p))
}

// AnnounceWrapper shows that this process is the wrapper of a job.
func (s Store) AnnounceWrapper(id string) (*Beacon, error) {
	return announce(s.wrapperPath(id, proc.Self()))
}

func announce(path string) (*Beacon, error) {
	file, err := createPrivate(path, os.O_RDWR)
	if err != nil {
		return nil, err
	}
	b := &Beacon{file: file, presence: Presence{Version: version, Process: proc.Self()}}
	err = unix.FcntlFlock(file.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EACCES) {
		return nil, errors.Join(ErrPresent, file.Close())
	}
	if b.IsDeleted() { // by the last owner, as it left
		_ = file.Close()
		return announce(path)
	}
	b.write()
	stopped := make(chan struct{})
	b.stop = sync.OnceFunc(func() { close(stopped) })
	go beat(path, stopped)
	return b, nil
}

func beat(path string, stopped <-chan struct{}) {
	for ticks := time.Tick(heartbeat); ; {
		select {
		case <-stopped:
			return
		case <-ticks:
			_ = unix.Utimes(path, nil) // the next beat tries again
		}
	}
}

// write may fail on a full disk. The lock still shows that the process lives.
func (b *Beacon) write() {
	data, _ := json.Marshal(b.presence)
	_, _ = b.file.WriteAt(fmt.Appendf(nil, "%-*s\n", presenceSize-1, data), 0)
}

// SetChild names a wrapper's command, which must not have been waited for.
func (b *Beacon) SetChild(pid int) {
	b.presence.Child = proc.Identify(pid)
	b.write()
}

// SetLooked says that a dispatcher has dealt with all that was stored before t.
func (b *Beacon) SetLooked(t time.Time) {
	b.presence.Looked = t
	b.write()
}

// IsDeleted reports whether someone has removed the file, or the whole store.
func (b *Beacon) IsDeleted() bool {
	own, ownErr := b.file.Stat()
	named, namedErr := os.Stat(b.file.Name())
	if ownErr != nil || namedErr != nil {
		return errors.Is(namedErr, os.ErrNotExist)
	}
	return !os.SameFile(own, named)
}

// Leave ends the presence.
func (b *Beacon) Leave() {
	b.stop()
	if !b.IsDeleted() {
		_ = os.Remove(b.file.Name()) // or else it is taken for that of a killed process
	}
	_ = b.file.Close()
}
