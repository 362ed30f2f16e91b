package monitor

import "github.com/berth/berth/internal/system/users"

// userNameLocked returns the login name, else the number, and "" for an unknown uid.
// m.mu must be held.
func (m *Monitor) userNameLocked(uid int) string {
	if uid < 0 {
		return ""
	}
	if _, ok := m.users[uid]; !ok {
		m.users[uid] = users.Name(uid)
	}
	return m.users[uid]
}
