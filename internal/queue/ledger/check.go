package ledger

// What berth doctor asks of the directory.

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

// Check proves that the administrator's file is sound and that leases work in the directory,
// by taking an empty one and finding it locked. It returns advice on what limits sharing, one
// sentence each. A directory that does not exist yet is not made.
func (l *Ledger) Check() (advice []string, err error) {
	if !proc.OnHost() {
		advice = append(advice,
			"this is a container: to share devices with other containers or the host, mount one directory in all and set "+EnvDir)
	}
	if _, err := l.loadSettings(); err != nil {
		return advice, err
	}
	top, err := l.open(false)
	if errors.Is(err, fs.ErrNotExist) {
		return advice, l.checkWritable()
	}
	if err != nil {
		return advice, err
	}
	defer top.close()
	var st unix.Stat_t
	if err := unix.Fstat(top.fd, &st); err != nil {
		return advice, l.fail(err)
	}
	if st.Mode&0o022 == 0 {
		advice = append(advice, "only its owner can write it, so other users cannot join the queue; chmod 1777 lets them")
	} else if st.Uid != 0 {
		advice = append(advice,
			fmt.Sprintf("its owner (uid %d) can delete anyone's lease; on a shared machine, have root own it", st.Uid))
	}
	if remote(top.fd) {
		advice = append(advice,
			"it is on a network file system, where machines would count each other's claims; set "+EnvDir+" to a local directory")
	}
	return advice, l.checkLocks(top)
}

// checkWritable returns an error unless the caller can write the directory, or make it.
func (l *Ledger) checkWritable() error {
	for path := l.path; ; path = filepath.Dir(path) {
		err := unix.Access(path, unix.W_OK|unix.X_OK)
		if err == nil {
			return nil
		}
		if !errors.Is(err, unix.ENOENT) || path == filepath.Dir(path) {
			return l.fail(err)
		}
	}
}

func (l *Ledger) checkLocks(top dir) error {
	f := l.newFile(record{ID: NewID(), Label: filepath.Base(os.Args[0]), Source: Loose})
	defer f.close()
	if err := f.hold(); err != nil {
		return err
	}
	e, _ := parseEntry(f.key().name(kindHeld))
	if p, err := top.readOrReap(e); p == nil {
		return l.fail(errors.Join(errors.New("its file system does not keep locks"), err))
	}
	return nil
}
