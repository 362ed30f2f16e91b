// Package users looks up the machine's accounts.
package users

import (
	"cmp"
	"context"
	"os/exec"
	"os/user"
	"strconv"
	"strings"
	"time"
)

// Name returns the login name for a uid, or else its number.
func Name(uid int) string {
	number := strconv.Itoa(uid)
	if u, err := user.LookupId(number); err == nil {
		return u.Username
	}
	return cmp.Or(askDirectory(number), number)
}

// Exists reports whether there is a user with this name or number.
func Exists(name string) bool {
	_, notNumber := strconv.ParseUint(name, 10, 32)
	_, notLocal := user.Lookup(name)
	return notNumber == nil || notLocal == nil || askDirectory(name) != ""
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
