package run

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

// crashJob notes its start and its end outside the disk that fills, and exits with its argument.
const crashJob = `echo start $BERTH_LEASE >>marks; echo output; sleep 0.$2; echo end $BERTH_LEASE >>marks; exit $1`

// A crashTest kills berth's processes at random moments, fills the disk that holds the users'
// stores, and cuts the power.
type crashTest struct {
	*machine
	rng        *rand.Rand
	submitters []submission
	counts     map[string]int
	pace       time.Duration
}

type submission struct {
	*shell
	user  *user
	group string
	jobs  int
}

func TestNothingIsLostOrRunTwice(t *testing.T) {
	t.Parallel()
	c := &crashTest{machine: newMachine(t, "24GiB", true), rng: rand.New(rand.NewPCG(7, 8)), counts: map[string]int{}}
	c.boot("box", "0")
	check(t, syscall.Mount("tmpfs", c.mkdir("disk", 0o777), "tmpfs", 0, "size=64m,mode=1777"))
	t.Cleanup(func() { _ = syscall.Unmount(c.path("disk"), syscall.MNT_DETACH) })
	for _, u := range labUsers {
		check(t, os.Symlink(c.mkdir(fmt.Sprint("disk/", u.uid), 0o777), c.path(fmt.Sprint("home", u.uid))))
	}
	for name, text := range map[string]string{"job.sh": crashJob, "marks": ""} {
		check(t, os.WriteFile(c.path(name), []byte(text), 0o666))
		check(t, os.Chmod(c.path(name), 0o666))
	}

	const cycle = 20 // rounds, in which the disk fills and the power fails once
	for round := 0; c.counts["kills"] < scaled(25, 1000) || round%cycle != 0; round++ {
		c.submit(round)
		c.killOne()
		switch round % cycle {
		case 5:
			c.sh("cat /dev/zero >disk/filler").exits(1)
		case 9:
			check(t, os.Remove(c.path("disk/filler")))
		case 15:
			c.restart(round)
		}
	}
	for _, s := range c.submitters {
		s.status()
	}
	for i := range labUsers {
		c.as(&labUsers[i], "berth release --all; berth wait --all").status()
		c.verify(&labUsers[i], true)
		c.as(&labUsers[i], "berth retry --lost; berth wait --all").status()
		c.verify(&labUsers[i], false)
	}
	t.Log(c.counts)
}

func (c *crashTest) submit(round int) {
	s := submission{user: &labUsers[round%len(labUsers)], jobs: 1}
	flags := fmt.Sprintf("--mem 10GiB --retries %d", c.rng.IntN(2))
	code := fmt.Sprint(3 * c.rng.IntN(2))
	if c.rng.IntN(3) == 0 {
		s.group, s.jobs = fmt.Sprint("g", round), 3
		flags += " --group " + s.group + " --param code=0,3,0"
		code = "{code}"
	}
	s.shell = c.as(s.user, "exec berth run --detach %s -- sh job.sh %s %d", flags, code, c.rng.IntN(3))
	c.submitters = append(c.submitters, s)
	if earlier := len(c.submitters) - 4; earlier >= 0 {
		c.submitters[earlier].status() // so that they do not pile up on a slow machine
	}
}

// killOne kills the latest submitter, or else lets it finish and kills a dispatcher or a wrapper.
func (c *crashTest) killOne() {
	latest := c.submitters[len(c.submitters)-1]
	kinds := [][]string{{"submitter"}, {DispatchCommand, WrapCommand}, {WrapCommand, DispatchCommand}}[c.rng.IntN(3)]
	if kinds[0] != "submitter" {
		began := time.Now()
		latest.status()
		c.pace = time.Since(began) // so that the moments are spread over a submitter's life on any machine
	}
	time.Sleep(time.Duration(c.rng.Int64N(int64(c.pace) + 1))) // the random moment
	for _, kind := range append(kinds, DispatchCommand, WrapCommand) {
		victims := c.helpers(kind)
		if kind == "submitter" && alive(latest.pid) {
			victims = []int{latest.pid}
		}
		if len(victims) > 0 && syscall.Kill(victims[c.rng.IntN(len(victims))], syscall.SIGKILL) == nil {
			c.counts["killed "+kind]++
			c.counts["kills"]++
			return
		}
	}
}

func (c *crashTest) restart(round int) {
	for _, s := range c.submitters[max(0, len(c.submitters)-4):] {
		killSession(s.pid)
		s.status()
	}
	c.powerOff()
	c.boot("box", fmt.Sprint(round))
	c.counts["restarts"]++
	for i := range labUsers {
		for _, j := range c.lsAs(&labUsers[i], "--all") {
			if slices.Contains([]string{"running", "waiting"}, j.State) {
				c.t.Fatalf("after a restart, job %s is %s", j.ID, j)
			}
		}
		c.as(&labUsers[i], "berth release --all").exits(0)
	}
}

func (c *crashTest) verify(u *user, mayBeLost bool) {
	marks := c.read("marks")
	byID := map[string]listed{}
	inGroup := map[string]int{}
	for _, j := range c.lsAs(u, "--all") {
		byID[j.ID] = j
		inGroup[j.Group]++
		starts, ends := strings.Count(marks, "start "+j.ID), strings.Count(marks, "end "+j.ID)
		finished := j.Attempts
		if starts != j.Attempts || ends != j.Attempts {
			finished = c.finishedAttempts(u, j.ID)
		}
		truth := map[string]string{"0": "done 0", "3": "failed exit 3"}[j.Command[2]]
		if isTrue := j.String() == truth || (mayBeLost && j.State == "lost"); !isTrue || starts > j.Attempts || ends < finished {
			c.t.Errorf("job %s is %s after %d attempts, of which %d finished; it started %d times and ended %d times\n%s",
				j.ID, j, j.Attempts, finished, starts, ends, c.as(u, "berth logs %s", j.ID).exits(0).stdout())
		}
		if mayBeLost {
			c.counts[j.State]++
		}
	}
	for _, s := range c.submitters {
		if s.user != u {
			continue
		}
		if n := inGroup[s.group]; s.group != "" && n != 0 && n != s.jobs {
			c.t.Errorf("%d of the %d jobs of %s were stored", n, s.jobs, s.group)
		}
		ids := strings.Fields(s.stdout())
		if status := s.status(); (status == 0 && len(ids) != s.jobs) || (status > 0 && !strings.Contains(s.stderr(), "no space left")) {
			c.t.Errorf("%s\nended with %d: %s%s", s.line, status, s.stdout(), s.stderr())
		} else if status > 0 && mayBeLost {
			c.counts["refused"]++
		}
		for _, id := range ids {
			if _, known := byID[id]; !known {
				c.t.Errorf("job %s was accepted, and is gone", id)
			}
		}
	}
}

// finishedAttempts counts those for which berth has recorded a status.
func (c *crashTest) finishedAttempts(u *user, id string) (n int) {
	var shown struct{ History []struct{ Status *int } }
	check(c.t, json.Unmarshal([]byte(c.as(u, "berth show --json %s", id).exits(0).stdout()), &shown))
	for _, attempt := range shown.History {
		if attempt.Status != nil {
			n++
		}
	}
	return n
}
