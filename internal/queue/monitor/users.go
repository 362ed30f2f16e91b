package monitor

import (
	"cmp"
	"context"
	"os/exec"
	"os/user"
	"strconv"
	"strings"
	"time"
)

// userNameLocked returns the login name, else the number, and "" for an unknown uid.
// m.mu must be held.
func (m *Monitor) userNameLocked(uid int) string {
	if uid < 0 {
		return ""
	}
	if _, ok := m.users[uid]; !ok {
		m.users[uid] = lookUpUser(strconv.Itoa(uid))
	}
	return m.users[uid]
}

// UserExists reports whether there is a user with this name or number.
func UserExists(name string) bool {
	_, notNumber := strconv.ParseUint(name, 10, 32)
	_, notLocal := user.Lookup(name)
	return notNumber == nil || notLocal == nil || askDirectory(name) != ""
}

func lookUpUser(uid string) string {
	if u, err := user.LookupId(uid); err == nil {
		return u.Username
	}
	return cmp.Or(askDirectory(uid), uid)
}

// askDirectory returns the login name for a name or number, or "". Without cgo, os/user reads
// /etc/passwd alone, and a cluster's users are in LDAP.
func askDirectory(nameOrUID string) string {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	entry, err := exec.CommandContext(ctx, "getent", "passwd", "--", nameOrUID).Output()
	if name, _, ok := strings.Cut(string(entry), ":"); err == nil && ok {
		return name
	}
	return ""
}
