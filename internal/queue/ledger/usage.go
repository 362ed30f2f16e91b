package ledger

// What each user has had of the machine. A user's file has one line for each hour in
// which they held anything, all of one length:
//
//	VERSION TIME RECENT CLAIMED USED JOBS
//
// TIME is the last change, in Unix seconds. RECENT is the use that the policy goes by, as
// of then. The rest are that hour's sums, the first two in GPU-seconds. A holder adds to
// the last line every chargeEvery and when it ends, so a kill loses little, and the
// policy reads only that line.

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/queue/policy"
)

const (
	usageVersion = 1
	usageLineLen = 96
	chargeEvery  = 5 * time.Minute
	maxUsageRead = 10 * 366 * 24 * usageLineLen // ten years
)

type usageLine struct {
	time                  time.Time
	recent, claimed, used float64
	jobs                  int
}

func (u usageLine) encode() []byte {
	line := fmt.Sprintf("%d %d %.4f %.4f %.4f %d", usageVersion, u.time.Unix(), u.recent, u.claimed, u.used, u.jobs)
	return fmt.Appendf(nil, "%-*s\n", usageLineLen-1, line)
}

// parseUsageLine takes a line of any version: later ones only add fields.
func parseUsageLine(line []byte) (u usageLine, ok bool) {
	var lineVersion, seconds int64
	_, err := fmt.Sscan(string(line), &lineVersion, &seconds, &u.recent, &u.claimed, &u.used, &u.jobs)
	u.time = time.Unix(seconds, 0)
	inRange := min(u.recent, u.claimed, u.used) >= 0 && max(u.recent, u.claimed, u.used) < 1e9 && u.jobs >= 0
	if err != nil || lineVersion < 1 || !inRange {
		return usageLine{}, false
	}
	return u, true
}

// lastUsageLine returns the last whole line of a file, and where it starts.
func lastUsageLine(fd int, size int64) (u usageLine, offset int64, ok bool) {
	var line [usageLineLen]byte
	offset = (size/usageLineLen - 1) * usageLineLen
	if n, _ := unix.Pread(fd, line[:], offset); n != usageLineLen {
		return usageLine{}, offset, false
	}
	u, ok = parseUsageLine(line[:])
	return u, offset, ok
}

// openOwnUsage opens the caller's file, passing over names that others have taken.
func (d dir) openOwnUsage() (fd int, ok bool) {
	for n := range int64(4) {
		fd, st, err := d.openRegular(key{n, strconv.Itoa(os.Geteuid())}.name(kindUsage), unix.O_RDWR|unix.O_CREAT)
		if err != nil {
			continue
		}
		if int(st.Uid) == os.Geteuid() && st.Nlink == 1 && unix.Fchmod(fd, fileMode) == nil {
			return fd, true
		}
		closeFD(fd)
	}
	return -1, false
}

// addUsage adds to the caller's file. A failure only makes the user look more modest.
func (d dir) addUsage(add usageLine) {
	fd, ok := d.openOwnUsage()
	if !ok {
		return
	}
	defer closeFD(fd)
	// Another job of the user's may be stopped while it has the lock, so the wait is short.
	for try := 0; try < 50 && lock(fd) != nil; try++ {
		time.Sleep(200 * time.Microsecond)
	}
	defer func() { _ = unlock(fd) }()
	var st unix.Stat_t
	if unix.Fstat(fd, &st) != nil {
		return
	}
	last, offset, ok := lastUsageLine(fd, st.Size)
	add.recent += last.recent * policy.Decay(add.time.Sub(last.time))
	if ok && add.time.Truncate(time.Hour).Equal(last.time.Truncate(time.Hour)) {
		add.claimed += last.claimed
		add.used += last.used
		add.jobs += last.jobs
	} else {
		offset += usageLineLen
	}
	_, _ = unix.Pwrite(fd, add.encode(), offset)
}

// eachUsageFile calls read for each user's file among entries, which are those of d.
func (d dir) eachUsageFile(entries []entry, read func(uid, fd int, size int64)) {
	for _, e := range entries {
		if e.kind != kindUsage {
			continue
		}
		if fd, st, err := d.openRegular(e.filename, unix.O_RDONLY); err == nil {
			read(int(st.Uid), fd, st.Size)
			closeFD(fd)
		}
	}
}

// recentUse returns each user's recent use, with what their leases have yet to add.
func (s *scan) recentUse() map[int]time.Duration {
	use := map[int]time.Duration{}
	s.top.eachUsageFile(s.entries, func(uid, fd int, size int64) {
		last, _, _ := lastUsageLine(fd, size)
		use[uid] += time.Duration(last.recent * policy.Decay(s.now.Sub(last.time)) * float64(time.Second))
	})
	for _, h := range s.holders {
		use[h.uid] += time.Duration(h.uncharged(s.instant).recent * float64(time.Second))
	}
	return use
}

// uncharged returns the recent use and the claimed time that r has run up since it was
// last charged. A preemptible job takes only room that nobody wants, so costs no turn.
func (r *record) uncharged(now Instant) (u usageLine) {
	if r.Charged == 0 {
		return u
	}
	d := now.Sub(r.Charged)
	for _, c := range r.Claims {
		if !r.Preemptible {
			u.recent += c.fraction(c.Bytes) * policy.Accrued(d).Seconds()
		}
		if c.onGPU() {
			u.claimed += c.fraction(c.Bytes) * d.Seconds()
		}
	}
	return u
}

// UserUsage is what one user has had of the GPUs. A tenth of a card's memory for ten hours
// counts as one hour.
type UserUsage struct {
	UID     int
	Claimed time.Duration
	Used    time.Duration // by the memory that was in use, or by the claim where that is unknown
	Jobs    int           // that ended, or still run
}

// Usage returns each user's use from the hour of since until now, most claimed first. It
// looks at devices for the present use of running jobs.
func (l *Ledger) Usage(devices []Device, since time.Time) ([]UserUsage, error) {
	s, err := l.scan(devices, scanOptions{})
	if err != nil {
		return nil, err
	}
	defer s.close()
	users := map[int]UserUsage{}
	add := func(uid int, line usageLine) {
		if line.claimed == 0 && line.jobs == 0 {
			return
		}
		u := users[uid]
		u.UID = uid
		u.Claimed += time.Duration(line.claimed * float64(time.Second))
		u.Used += time.Duration(line.used * float64(time.Second))
		u.Jobs += line.jobs
		users[uid] = u
	}
	s.top.eachUsageFile(s.entries, func(uid, fd int, size int64) {
		data := make([]byte, min(size, maxUsageRead))
		n, _ := unix.Pread(fd, data, size-int64(len(data)))
		for text := range bytes.Lines(data[:max(n, 0)]) {
			if line, ok := parseUsageLine(text); ok && line.time.Unix() >= since.Unix() {
				add(uid, line)
			}
		}
	})
	for _, h := range s.holders {
		add(h.uid, s.runningUsage(h))
	}
	return slices.SortedFunc(maps.Values(users), func(a, b UserUsage) int {
		return cmp.Or(cmp.Compare(b.Claimed, a.Claimed), cmp.Compare(a.UID, b.UID))
	}), nil
}

// runningUsage returns what h has yet to add to its user's file, taking its present use for all that time.
func (s *scan) runningUsage(h *peer) usageLine {
	line := h.uncharged(s.instant)
	if line.claimed == 0 {
		return line
	}
	line.jobs = 1
	for _, c := range h.Claims {
		used := s.useOf(h, c.UUID)
		if used < 0 {
			used = c.Bytes
		}
		if c.onGPU() {
			line.used += c.fraction(used) * s.instant.Sub(h.Charged).Seconds()
		}
	}
	return line
}
