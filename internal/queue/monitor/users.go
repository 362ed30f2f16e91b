package monitor

import (
	"context"
	"os/exec"
	"os/user"
	"strconv"
	"strings"
	"time"
)

// userName returns the login name, else the number, and "" for an unknown uid.
// m.mu must be held.
func (m *Monitor) userName(uid int) string {
	if uid < 0 {
		return ""
	}
	if _, ok := m.users[uid]; !ok {
		m.users[uid] = lookUpUser(strconv.Itoa(uid))
	}
	return m.users[uid]
}

func lookUpUser(uid string) string {
	if u, err := user.LookupId(uid); err == nil {
		return u.Username
	}
	// Without cgo, os/user reads /etc/passwd alone, and a cluster's users are in LDAP.
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	entry, err := exec.CommandContext(ctx, "getent", "passwd", uid).Output()
	if name, _, ok := strings.Cut(string(entry), ":"); err == nil && ok {
		return name
	}
	return uid
}
