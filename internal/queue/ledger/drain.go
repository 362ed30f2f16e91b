package ledger

// A drained device takes no new job. The mark is a file named after the device, and it
// counts only if it belongs to root or to the directory's owner.

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// drainID is the id in the name of a device's mark.
func drainID(uuid string) string { return strconv.FormatUint(hash(uuid), 16) }

func (d dir) isAdministrator(uid uint32) bool {
	var st unix.Stat_t
	return uid == 0 || (unix.Fstat(d.fd, &st) == nil && st.Uid == uid)
}

// drained reports whether entries, which are those of d, have a mark for the device.
func (d dir) drained(entries []entry, uuid string) bool {
	return slices.ContainsFunc(entries, func(e entry) bool {
		if e.kind != kindDrain || e.id != drainID(uuid) {
			return false
		}
		var st unix.Stat_t
		return unix.Fstatat(d.fd, e.filename, &st, unix.AT_SYMLINK_NOFOLLOW) == nil && d.isAdministrator(st.Uid)
	})
}

// SetDrained keeps new jobs off a device, or lets them on again. Running jobs go on.
func (l *Ledger) SetDrained(d Device, drained bool) error {
	top, err := l.open(drained)
	if errors.Is(err, fs.ErrNotExist) && !drained {
		return nil
	}
	if err != nil {
		return err
	}
	defer top.close()
	if !top.isAdministrator(uint32(os.Geteuid())) {
		return fmt.Errorf("only root or the owner of %s may drain a device or undo that; run it with sudo", l.typed)
	}
	mark := key{id: drainID(d.UUID)}.name(kindDrain)
	if drained {
		err = top.writeDrainMark(mark, d.UUID)
	} else {
		err = unix.Unlinkat(top.fd, mark, 0)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return l.fail(err)
	}
	l.wake([]Device{d}, "")
	return nil
}

// writeDrainMark replaces whatever another user may have put under the mark's name.
func (d dir) writeDrainMark(mark, uuid string) error {
	data, err := json.Marshal(struct {
		Version int    `json:"version"`
		UUID    string `json:"uuid"`
	}{1, uuid})
	if err != nil {
		return err
	}
	draft := key{d.l.now().UnixNano(), NewID()}.name(kindNew)
	if err := d.createFile(draft, append(data, '\n')); err != nil {
		return err
	}
	defer d.remove(draft)
	return unix.Renameat(d.fd, draft, d.fd, mark)
}
