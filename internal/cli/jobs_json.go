package cli

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"time"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/text"
)

type listedJSON struct {
	ID         string      `json:"id"`
	Name       string      `json:"name"`
	Group      *string     `json:"group"`
	State      jobs.State  `json:"state"`
	Status     *int        `json:"status"`
	Cause      *jobs.Cause `json:"cause"`
	Command    []string    `json:"command"`
	Dir        *string     `json:"dir"`
	Attempts   int         `json:"attempts"`
	ClaimBytes *int64      `json:"claim_bytes"`
	PeakBytes  *int64      `json:"peak_bytes"`
	Devices    []string    `json:"devices"`
	Host       string      `json:"host"`
	Submitted  time.Time   `json:"submitted"`
	Started    *time.Time  `json:"started"`
	Ended      *time.Time  `json:"ended"`
	Log        *string     `json:"log"`
}

func listedOf(store jobs.Store, j *jobs.Job) listedJSON {
	latest := j.Latest()
	return listedJSON{
		ID:         j.ID,
		Name:       j.Name,
		Group:      nullIfZero(j.Group),
		State:      j.State,
		Status:     statusJSON(j.Status),
		Cause:      causeJSON(j.Cause),
		Command:    neverNull(j.Args),
		Dir:        nullIfZero(j.Dir),
		Attempts:   j.Attempts,
		ClaimBytes: nullIfZero(claimOf(j)),
		PeakBytes:  nullIfZero(latest.Peak),
		Devices:    neverNull(latest.Devices),
		Host:       cmp.Or(latest.Host, j.Site.Host),
		Submitted:  j.Submitted,
		Started:    nullIfZero(latest.Started),
		Ended:      nullIfZero(j.Ended()),
		Log:        given(store.LogPath(j), !j.Attached),
	}
}

// claimOf returns the claim that a job has or had, or else the one that it will ask for.
func claimOf(j *jobs.Job) int64 {
	if latest := j.Latest(); !latest.Started.IsZero() {
		return latest.Claim
	}
	return j.Claim
}

func statusJSON(status int) *int { return given(status, status != jobs.NoStatus) }

func causeJSON(cause jobs.Cause) *jobs.Cause {
	return given(cause, cause != "" && cause != jobs.CauseStranded)
}

func neverNull(list []string) []string {
	if list == nil {
		return []string{}
	}
	return list
}

// printJobsJSON prints {"jobs": [...]} with one job a line. There may be a hundred thousand,
// so they are not indented, and several are encoded at once.
func (a *app) printJobsJSON(store jobs.Store, list []*jobs.Job) error {
	const batch, ahead = 1000, 4
	batches := make(chan chan []byte, ahead)
	go func() {
		defer close(batches)
		for start := 0; start < len(list); start += batch {
			encoded := make(chan []byte, 1)
			batches <- encoded
			go func() { encoded <- encodeJobs(store, list[start:min(start+batch, len(list))], start == 0) }()
		}
	}()
	w := bufio.NewWriter(a.out) // its Flush reports any failure
	_, _ = w.WriteString(`{"jobs": [`)
	for encoded := range batches {
		_, _ = w.Write(<-encoded)
	}
	_, _ = w.WriteString("\n]}\n")
	return w.Flush()
}

func encodeJobs(store jobs.Store, list []*jobs.Job, isFirst bool) []byte {
	buffer := bytes.NewBuffer(make([]byte, 0, 600*len(list)))
	encoder := json.NewEncoder(buffer)
	encoder.SetEscapeHTML(false)
	for i, j := range list {
		if i > 0 || !isFirst {
			buffer.WriteByte(',')
		}
		buffer.WriteString("\n  ")
		listed := listedOf(store, j)
		_ = encoder.Encode(&listed) // every value can be encoded
		buffer.Truncate(buffer.Len() - len("\n"))
	}
	return text.SafeJSON(buffer.Bytes())
}
