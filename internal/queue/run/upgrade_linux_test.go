package run

import (
	"testing"

	"github.com/berth/berth/internal/queue/ledger"
)

// pip moves the program that it replaces, and then deletes it.
func TestWaitingJobsOutliveAnUpgrade(t *testing.T) {
	m := newMachine(t, "24GiB")
	m.sh("mkdir env && cp bin/berth env/berth").exits(0)
	blocker := m.hold("blocker", "--mem 20GiB")
	m.sh("env/berth run --mem 20GiB --name sweep --param n=1,2,3 -- echo {n}").exits(0)
	m.sh("env/berth run --detach --mem 20GiB --name last -- sleep 60").exits(0)
	m.await("sweep", ledger.Waiting)
	m.sh("mv env/berth env/old && rm env/old").exits(0)
	blocker.send()
	m.await("last", ledger.Running) // with no command of the user's, which would revive the queue
}
