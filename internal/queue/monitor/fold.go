package monitor

// Like jobs that wait share one row of berth top, so that a sweep takes one line.

import "github.com/berth/berth/internal/queue/ledger"

const (
	// minFolded is the fewest like jobs that share a row.
	minFolded = 3
	// maxKinds is how many rows one user's detached jobs take before the rest share one.
	maxKinds = 4
)

// A kind is equal for waiting jobs that can share a row.
type kind struct {
	uid     int
	command uint16
	name    string // where the command is unknown
	claim   string
	stopped bool
	mixed   bool // it stands for all of a user's further kinds
}

func kindOf(j Job) kind {
	k := kind{uid: j.uid, command: j.command, claim: j.claim(), stopped: j.Stopped}
	if j.command == 0 {
		k.name = value(j.Name)
	}
	return k
}

// fold returns the rows of the screen. The waiting jobs of a sweep are one row: the first of
// them, with the others added to its More.
func fold(jobs []Job) (rows []Job) {
	kinds := make([]kind, len(jobs))
	total := map[kind]int{}
	shown := map[int]int{} // kinds of detached jobs, by user
	for i, j := range jobs {
		if j.State != ledger.Waiting {
			continue
		}
		kinds[i] = kindOf(j)
		if j.dispatched && total[kinds[i]] == 0 {
			shown[j.uid]++
			if shown[j.uid] > maxKinds {
				kinds[i] = kind{uid: j.uid, mixed: true}
			}
		}
		total[kinds[i]] += 1 + j.More
	}
	seen := map[kind]bool{}
	for i, j := range jobs {
		switch k := kinds[i]; {
		case j.State != ledger.Waiting || total[k] < minFolded:
			rows = append(rows, j)
		case !seen[k]:
			seen[k] = true
			j.More = total[k] - 1
			rows = append(rows, j)
		}
	}
	return rows
}
