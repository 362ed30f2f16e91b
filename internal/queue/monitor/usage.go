package monitor

import (
	"time"

	"github.com/berth/berth/internal/queue/ledger"
)

// Usage is what each user has had of the GPUs. It is the JSON of "berth usage".
type Usage struct {
	Since time.Time   `json:"since"`
	Users []UserUsage `json:"users"`
}

// UserUsage is one user's part. A tenth of a card's memory for ten hours is one GPU-hour.
type UserUsage struct {
	User    string  `json:"user"`
	Claimed float64 `json:"claimed_gpu_hours"`
	Used    float64 `json:"used_gpu_hours"`
	Jobs    int     `json:"jobs"`
}

// Usage returns the use since the given time, most claimed first.
func (m *Monitor) Usage(since time.Time) (Usage, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	users, err := m.ledger.Usage(ledger.Devices(m.devices...), since)
	out := Usage{Since: *moment(since), Users: []UserUsage{}}
	for _, u := range users {
		out.Users = append(out.Users, UserUsage{m.userNameLocked(u.UID), u.Claimed.Hours(), u.Used.Hours(), u.Jobs})
	}
	return out, err
}
