package ledger

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

// Check proves that leases work in the directory, by taking an empty one and
// finding it locked. It returns advice on what limits sharing, one sentence each.
// A directory that does not exist yet is not made.
func (l *Ledger) Check() (advice []string, err error) {
	if !proc.OnHost() {
		advice = append(advice, "this is a container: to share devices with other containers or the host, mount one directory in all and set "+EnvDir)
	}
	top, err := l.open(false)
	if errors.Is(err, fs.ErrNotExist) {
		for parent := filepath.Dir(filepath.Clean(l.path)); ; parent = filepath.Dir(parent) {
			if err := unix.Access(parent, unix.W_OK|unix.X_OK); err == nil {
				return advice, nil
			} else if err != unix.ENOENT || parent == filepath.Dir(parent) {
				return advice, l.fail(err)
			}
		}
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
		advice = append(advice, fmt.Sprintf("its owner (uid %d) can delete anyone's lease; on a shared machine, have root own it", st.Uid))
	}
	if remote(top.fd) {
		advice = append(advice, "it is on a network file system, where machines would count each other's claims; set "+EnvDir+" to a local directory")
	}
	f := l.newFile(record{ID: NewID(), Label: filepath.Base(os.Args[0]), Source: Loose})
	defer f.close()
	if err := f.hold(); err != nil {
		return advice, err
	}
	e, _ := parseEntry(f.name(kindHeld))
	if j, err := top.read(e); j == nil {
		return advice, l.fail(errors.Join(errors.New("its file system does not keep locks"), err))
	}
	return advice, nil
}
