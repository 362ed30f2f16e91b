package drivers

import "testing"

func TestACardWithoutAJobIsIdle(t *testing.T) {
	for _, quirks := range []string{"desktop", "mps", "leftover", "desktop,mps,leftover", "desktop,mps,hostpids", "desktop,wsl", "desktop,nopids"} {
		t.Run(quirks, func(t *testing.T) {
			m := newMachine(t, "24GiB", quirks)
			m.expect(0, "berth run --no-wait -- true", "started on cuda:0")
			m.expect(0, "berth doctor --timeout 10m --json", `"idle": true`, "cuda:0 is idle")
		})
	}
}

func TestACardWithAJobOutsideTheQueueIsNot(t *testing.T) {
	for _, c := range []struct{ quirks, hog, blocker string }{
		{"desktop,mps", "1MiB", "hog (pid"},
		{"hostpids", "1MiB", "cannot be seen from here"},
		{"wddm", "1MiB", "hog (pid"},
		{"nopids", "8GiB", "does not list"},
		{"wsl", "8GiB", "does not list"},
		{"nopids", "1GiB", "90% load"},
	} {
		t.Run(c.quirks+","+c.hog, func(t *testing.T) {
			m := newMachine(t, "24GiB", c.quirks)
			m.start("hog "+c.hog+" 600", "holds")
			// The simulator forgets load after a second, which a starved hog can let pass.
			m.eventually("berth run --no-wait -- true", c.blocker)
			m.eventually("berth doctor --timeout 10m --json", `"idle": false`, c.blocker)
			m.expect(0, "berth run --no-wait --mem 1GiB -- true")
		})
	}
}

func TestAWaiterNamesWhatBlocksIt(t *testing.T) {
	m := newMachine(t, "24GiB", "desktop")
	m.start("hog 1GiB 600", "holds")
	m.start("berth run -- true", "hog (pid")
}

func TestExclusiveCardsAreTakenWhole(t *testing.T) {
	m := newMachine(t, "24GiB,24GiB", "exclusive")
	const job = "berth run --no-wait --mem 2GiB -- hog 1GiB 600"
	m.start(job, "holds")
	m.start(job, "holds")
	m.expect(124, job)
	m.expect(0, "berth doctor --timeout 10m", "one process at a time")
}
