package slurm

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

// sweepTrainer stands in for python. It notes where it runs, and ends once a file exists.
const sweepTrainer = `#!/bin/sh
echo "$SLURM_JOB_ID $CUDA_VISIBLE_DEVICES" >>placed
until [ -e "go-$SLURM_JOB_ID" ]; do sleep 0.1; done
exec "$LD_LIBRARY_PATH/hog" 7GiB 0
`

// testSweep runs the manual's two scripts, with the first allocation cancelled halfway.
func (c *cluster) testSweep(t *testing.T) {
	c = c.withGPUs(t)
	c.env = append(c.env, "CUDASIM_DEVICES=24GiB,24GiB,24GiB,24GiB")
	manual := testenv.Must(os.ReadFile(filepath.Join(testenv.Root(t), "docs/jobs.md")))
	scripts := regexp.MustCompile("(?s)```bash\n(.*?)```").FindAllStringSubmatch(string(manual), -1)
	c.sh(t, `mkdir sweep; cd sweep; printf %s "$1" >python; chmod +x python; printf %s "$2" >first; printf '#!/bin/bash\n%s' "$3" >second; : >placed`,
		sweepTrainer, scripts[0][1], scripts[1][1])
	sbatch := func(args string) string { return c.sh(t, `cd sweep; PATH=$PWD:$PATH sbatch --parsable --mem=1G `+args) }
	states := func() string {
		return strings.Join(strings.Fields(c.sh(t, `berth ls --group lr --json | grep -o '"state":"[a-z]*' | cut -d'"' -f4 | sort | uniq -c`)), " ")
	}
	placed := func(job string) string {
		return strings.Join(strings.Fields(c.sh(t, `awk -v job="$1" '$1 == job {print $2}' sweep/placed | sort -u`, job)), ",")
	}
	endsWith := func(want string) {
		t.Helper()
		unfinished := regexp.MustCompile("running|waiting")
		c.await(t, "the allocation to end", func() bool { return c.sh(t, "squeue -h") == "" && !unfinished.MatchString(states()) })
		if got := states(); got != want {
			t.Fatalf("the sweep has %s; want %s\n%s", got, want, c.sh(t, "berth ls --group lr"))
		}
	}

	neighbour := sbatch("--gres=gpu:2 --wrap 'sleep 1000'")
	first := sbatch("first")
	c.await(t, "four jobs to run", func() bool { return c.sh(t, "wc -l <sweep/placed") == "4" })
	if got, gpus := states(), placed(first); got != "4 running 5 waiting" || gpus != "2,3" {
		t.Errorf("the sweep has %s, on GPUs %s", got, gpus)
	}
	c.sh(t, `scancel "$1" "$2"`, first, neighbour)
	endsWith("5 held 4 lost")

	second := sbatch("--gres=gpu:1 second")
	c.sh(t, `: >"sweep/go-$1"`, second)
	endsWith("9 done")
	if gpus, starts := placed(second), c.sh(t, "wc -l <sweep/placed"); gpus != "0" || starts != "13" {
		t.Errorf("after %s starts, the second allocation has used GPUs %s", starts, gpus)
	}
}
