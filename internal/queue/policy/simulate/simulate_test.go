package simulate

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/queue/policy"
	"github.com/berth/berth/internal/testenv"
)

const (
	card = 80 << 20
	day  = 24 * time.Hour
)

var eightGPUs = Machine{GPUs: 8, Bytes: card}

// The small jobs keep coming for weeks. Each is a command whose many earlier runs took
// a second, and each takes hours, so that the machine would never drain by itself.
func TestAnEndlessStreamWithWrongGuessesStarvesNobody(t *testing.T) {
	const smallRun = 5 * time.Hour
	for _, c := range []struct {
		gpus, wide int
		maxWait    time.Duration
	}{{8, 8, 0}, {8, 3, 0}, {2, 1, 0}, {8, 8, 6 * time.Hour}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			m := Machine{GPUs: c.gpus, Bytes: card, Settings: policy.Settings{MaxWait: c.maxWait}}
			bound := policy.DefaultMaxWait
			if c.maxWait > 0 {
				bound = c.maxWait
			}
			jobs := []Job{{User: "large", Submit: day, GPUs: c.wide, Bytes: card, Run: time.Hour}}
			every := smallRun / time.Duration(3*c.gpus)
			for at := time.Duration(0); at < 2*day+bound; at += every {
				small := Job{User: "small", Command: at.String(), Submit: at, GPUs: 1, Bytes: card / 4, Run: smallRun}
				jobs = append(jobs, small)
			}
			starts := playKnowing(m, jobs, policy.Run{Took: time.Second})
			large, overdue := starts[0].At, day+bound
			if large > overdue+smallRun {
				t.Errorf("the large job waited %s", large-day)
			}
			if large < day+smallRun {
				t.Errorf("the large job waited only %s, so the stream tests nothing", large-day)
			}
			for _, s := range starts[1:] {
				if s.At >= overdue && s.At < large {
					t.Fatalf("a small job started at %s, after the large one was overdue", s.At)
				}
			}
		})
	}
}

// playKnowing is Play for a policy that has often seen each of the small user's commands end as run did.
func playKnowing(m Machine, jobs []Job, run policy.Run) []Start {
	s := newSimulation(m, jobs)
	for _, j := range jobs {
		if j.User == "small" {
			s.history[command{s.uidOf(j.User), j.Command}] = slices.Repeat([]policy.Run{run}, policy.History)
		}
	}
	return s.play()
}

func TestAColleaguesSweepHoldsNobodyUpForLong(t *testing.T) {
	for _, run := range []time.Duration{time.Second, time.Minute, time.Hour} {
		for _, gpus := range []int{1, 2, 8} {
			var jobs []Job
			for i := range 500 {
				jobs = append(jobs, Job{User: "sweeper", GPUs: 1, Bytes: card, Run: run - time.Duration(i%7)*run/20})
			}
			jobs = append(jobs, Job{User: "other", Submit: 20 * run, GPUs: gpus, Bytes: card, Run: time.Hour})
			starts := testenv.Must(Play(eightGPUs, jobs))
			if waited := starts[500].At - 20*run; waited > 2*run {
				t.Errorf("a job of %d GPUs waited %s behind jobs of %s", gpus, waited, run)
			}
			if !slices.IsSortedFunc(starts[:500], func(a, b Start) int { return int(a.At - b.At) }) {
				t.Error("the sweep did not start in order")
			}
		}
	}
}

func TestASweepUsesRoomThatWouldStandIdle(t *testing.T) {
	jobs := []Job{
		{User: "a", GPUs: 1, Bytes: card, Run: 10 * time.Hour},
		{User: "b", GPUs: 8, Bytes: card, Run: time.Hour},
	}
	jobs[1].Submit = time.Second
	jobs = append(jobs, slices.Repeat([]Job{{User: "c", Submit: time.Minute, GPUs: 1, Bytes: card, Run: 30 * time.Minute}}, 500)...)
	starts := testenv.Must(Play(eightGPUs, jobs))
	if starts[2+7*18].At > 10*time.Hour {
		t.Error("the sweep did not keep seven GPUs busy while the wide job waited for the eighth")
	}
	if starts[1].At > 10*time.Hour+30*time.Minute {
		t.Errorf("the wide job started at %s", starts[1].At)
	}
}

func TestUsersTakeTurns(t *testing.T) {
	for _, run := range []time.Duration{time.Second, time.Hour} {
		var jobs []Job
		for _, user := range []string{"a", "b", "c"} {
			jobs = append(jobs, slices.Repeat([]Job{{User: user, GPUs: 1, Bytes: card, Run: run}}, 4)...)
		}
		order := make([]string, len(jobs))
		for i, s := range testenv.Must(Play(Machine{GPUs: 1, Bytes: card}, jobs)) {
			order[s.At/run] = jobs[i].User
		}
		if got := strings.Join(order, ""); got != "abcabcabcabc" {
			t.Errorf("jobs of %s ran in the order %s", run, got)
		}
	}
}

func TestThePolicyCannotSeeAJobsLength(t *testing.T) {
	jobs := []Job{
		{Command: "first", GPUs: 8, Bytes: card, Run: time.Hour},
		{Command: "long", Submit: time.Second, GPUs: 8, Bytes: card, Run: day},
		{Command: "short", Submit: 2 * time.Second, GPUs: 8, Bytes: card, Run: time.Second},
	}
	if starts := testenv.Must(Play(eightGPUs, jobs)); starts[1].At != time.Hour {
		t.Errorf("the starts are %v", starts)
	}
}

func TestFirstFitAndScore(t *testing.T) {
	jobs := []Job{
		{User: "a", GPUs: 1, Run: time.Hour},
		{User: "b", GPUs: 8, Run: time.Hour},
		{User: "a", Submit: time.Minute, GPUs: 1, Run: 119 * time.Minute},
	}
	want := Waits{Mean: 40, Longest: 120, Wide: 120, Others: 120}
	if got := Score(jobs, FirstFit(eightGPUs, jobs)); got != want {
		t.Errorf("the waits are %+v; want %+v", got, want)
	}
}

const workload = "id,submit_s,user,command,gpus,mem_mib,run_s,time_s\n7,0,u,c,8,80,90,\n8,1.5,u,c,1,40,60,120\n"

func TestWorkloadAsPeopleSaveIt(t *testing.T) {
	want := testenv.Must(ReadWorkload(strings.NewReader(workload)))
	var schedule strings.Builder
	if err := WriteSchedule(&schedule, want, testenv.Must(Play(eightGPUs, want))); err != nil {
		t.Fatal(err)
	}
	if schedule.String() != "id,start_s,gpus\n7,0,0 1 2 3 4 5 6 7\n8,90,0\n" {
		t.Errorf("the schedule is\n%s", schedule.String())
	}
	for _, variant := range []string{
		"\ufeff" + strings.ReplaceAll(workload, "\n", "\r\n"),
		strings.ReplaceAll(workload, ",", ", ") + "\n,,,\n",
		strings.TrimSpace(strings.Replace(workload, "id,submit_s", "ID,Submit_S", 1)),
	} {
		if got, err := ReadWorkload(strings.NewReader(variant)); !reflect.DeepEqual(got, want) {
			t.Errorf("%q gives %v, %v", variant, got, err)
		}
	}
}

func TestMistakesInAWorkload(t *testing.T) {
	for input, want := range map[string]string{
		"":                                                 `no column "id"`,
		workload + "9,soon,u,c,1,1,1,\n":                   `line 4: submit_s is "soon"`,
		workload + "9,1,u,c,1,1,-1,\n":                     `line 4: run_s is "-1"`,
		workload + "9,1,u,c,1.5,1,1,\n":                    `line 4: gpus is "1.5"`,
		workload + "9,1,u,c,9,1,1,\n":                      "job 9 can never fit",
		workload + "9,1,u,c,1,81,1,\n":                     "job 9 can never fit",
		workload + "9,1,u,c,1,1,100,99\n":                  "line 4: run_s is longer than time_s",
		workload + strings.Repeat("9,1,u,c,1,1,1e9,\n", 4): "longer than 100 years",
	} {
		jobs, err := ReadWorkload(strings.NewReader(input))
		if err == nil {
			_, err = Play(eightGPUs, jobs)
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v; want %s", input, err, want)
		}
	}
}

func FuzzWorkload(f *testing.F) {
	f.Add(workload)
	f.Fuzz(func(t *testing.T, input string) {
		jobs, err := ReadWorkload(strings.NewReader(input))
		if err != nil {
			return
		}
		starts, _ := Play(eightGPUs, jobs)
		for i, s := range starts {
			if s.At < jobs[i].Submit || len(s.GPUs) != jobs[i].GPUs {
				t.Errorf("%+v starts as %+v", jobs[i], s)
			}
		}
	})
}
