package release

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/internal/cli"
	"github.com/berth/berth/internal/testenv"
)

// A user has a home, a ledger and a folder with the files that the manual's commands name.
type user struct {
	dir string
	env []string
}

func newUser(t *testing.T, env ...string) *user {
	source, u := testenv.ReleasedSource(t), &user{dir: t.TempDir()}
	for name, from := range map[string]string{
		"model.safetensors":               "models/tiny-llama.safetensors",
		"last.ckpt":                       "tensorfile/testdata/samples/lightning.ckpt",
		"weights.pt":                      "tensorfile/testdata/samples/state-dict.pt",
		"runs/a/epoch=0-step=400.ckpt":    "ckpt/testdata/lightning.ckpt",
		"runs/a/model_1.pt":               "tensorfile/testdata/samples/state-dict.pt",
		"snapshot.pickle":                 "internal/trace/testdata/snapshot.pickle",
		"runs/broken/epoch=0-step=1.ckpt": "tensorfile/testdata/samples/truncated.pt",
	} {
		write(t, filepath.Join(u.dir, name), read(t, source, from))
	}
	write(t, filepath.Join(u.dir, "trace"), "a 0 4096\nf 0\n")
	u.env = append([]string{"HOME=" + t.TempDir(), "BERTH_LEDGER_DIR=" + t.TempDir(), "BERTH_CONFIG=" + os.DevNull}, env...)
	return u
}

// sh runs a script in which berth is the given command.
func (u *user) sh(t *testing.T, berth, script string) (stdout string, status int) {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "sh", "-c", script)
	cmd.Dir, cmd.Stderr = u.dir, &stderr
	cmd.Env = append([]string{"PATH=" + filepath.Dir(berth) + ":" + os.Getenv("PATH")}, u.env...)
	out, err := cmd.Output()
	if cmd.ProcessState == nil {
		t.Fatal(err)
	}
	t.Logf("%s: %s\n%s", berth, script, &stderr)
	return string(out), cmd.ProcessState.ExitCode()
}

func twoGPUs(t *testing.T) []string {
	return []string{"LD_LIBRARY_PATH=" + testenv.CUDASim(t), "CUDASIM_DEVICES=24GiB,24GiB", "CUDASIM_STATE=" + t.TempDir()}
}

func TestManualsCommandLinesAreAccepted(t *testing.T) {
	line := regexp.MustCompile(`(?m)(?:^ *|^\$ |\$\(|srun [^\n]*?)berth ([a-z][^\n|)#&\\]*)`)
	api := read(t, testenv.ReleasedSource(t), "api.txt")
	checked := 0
	for _, block := range regexp.MustCompile("(?s)```[a-z]*\n.*?```").FindAllString(manual(t), -1) {
		for _, m := range line.FindAllStringSubmatch(block, -1) {
			words := strings.Fields(m[1])
			if !strings.Contains(api, "command berth "+words[0]+"\n") {
				continue // a sentence of some command's help
			}
			cmd, args, err := cli.Tree().Find(words)
			if err == nil {
				err = cmd.ParseFlags(args)
			}
			if err != nil {
				t.Errorf("berth %s: %v", m[1], err)
			}
			checked++
		}
	}
	if checked < 50 {
		t.Errorf("only %d command lines were found", checked)
	}
}

// Each script ends with the status that it had. It prints the same, or JSON that has all the old fields.
func TestScriptsGiveWhatTheyGave(t *testing.T) {
	scripts := []string{
		`berth devices --json`,
		`berth doctor --json`,
		`berth version --json`,
		`berth cores && berth cores --workers`,
		`berth job --json`,
		`berth job --export`,
		`berth top --json`,
		`berth metrics | sed -n 's/^# TYPE berth_device_[a-z_]*total[a-z_]* //p'`,
		`berth load --verify --json model.safetensors`,
		`berth load --dry-run --json model.safetensors`,
		`berth inspect weights.pt --verify --sha256 --json`,
		`berth convert last.ckpt out.safetensors --key state_dict --dtype bfloat16 >&2 && cksum out.safetensors`,
		`berth convert model.safetensors out.npz --json`,
		`berth replay trace --capacity 80GiB --min-capacity --json`,
		`berth replay snapshot.pickle --plot memory.svg --json`,
		`berth ckpt last runs/a --or none`,
		`berth ckpt last runs/a --pattern 'model_*.pt' --by step`,
		`berth ckpt last runs/missing --or none`,
		`berth ckpt last runs/missing`,
		`berth ckpt last runs/broken --or none`,
		`berth ckpt last runs/a --json`,
		`berth ckpt list runs/a --by step --json`,
		`berth run --mem 1GiB -- sh -c 'echo ${BERTH_LEASE:+inside}; exit 3'`,
		`berth run --devices cpu --mem 1GiB -- sh -c 'echo "[$CUDA_VISIBLE_DEVICES]"'`,
		`berth run --gpus 2 -- sh -c 'berth run -- echo one && berth run -- echo two'`,
		`berth run --mem 8GiB --cap --devices 0,1 --timeout 2h -- printenv PYTORCH_CUDA_ALLOC_CONF`,
		`berth run --mem 100TiB -- true`,
		`berth run -- no-such-command`,
		`a=$(berth run --detach --mem 1GiB -- sh -c 'echo done; exit 4'); berth wait $a; echo $?; berth logs $a | grep -x done`,
		`a=$(berth run --detach --mem 1GiB -- true); berth wait --json $a`,
		`a=$(berth run --detach --mem 1GiB -- true); berth logs -f --json $a`,
		`a=$(berth run --detach --mem 1GiB -- sleep 600); berth cancel --json $a`,
		`a=$(berth run --detach --mem 1GiB -- sleep 600); berth cancel $a; berth wait $a`,
	}
	for machine, env := range map[string]func(*testing.T) []string{
		"no GPU":   func(*testing.T) []string { return []string{"CUDA_VISIBLE_DEVICES="} },
		"two GPUs": twoGPUs,
	} {
		for _, script := range scripts {
			t.Run(machine, func(t *testing.T) {
				was, oldStatus := newUser(t, env(t)...).sh(t, testenv.Released(t), script)
				now, status := newUser(t, env(t)...).sh(t, testenv.Berth(t), script)
				var oldValue, value any
				switch {
				case status != oldStatus:
					t.Errorf("the status was %d, and is %d", oldStatus, status)
				case !strings.HasPrefix(was, "{"):
					if now != was {
						t.Errorf("it printed %q, and prints %q", was, now)
					}
				case json.Unmarshal([]byte(was), &oldValue) != nil || json.Unmarshal([]byte(now), &value) != nil:
					t.Errorf("not JSON:\n%s\n%s", was, now)
				default:
					checkFields(t, "", oldValue, value)
				}
			})
		}
	}
}

// checkFields requires that now has every field of was, with a value of the same type. Lists are
// compared by their first items.
func checkFields(t *testing.T, path string, was, now any) {
	if was != nil && fmt.Sprintf("%T", was) != fmt.Sprintf("%T", now) {
		t.Errorf("%s was %v, and is %v", path, was, now)
		return
	}
	switch was := was.(type) {
	case map[string]any:
		for name, value := range was {
			if field, found := now.(map[string]any)[name]; found {
				checkFields(t, path+"."+name, value, field)
			} else {
				t.Errorf("%s.%s is gone", path, name)
			}
		}
	case []any:
		items := now.([]any)
		if len(was) > 0 && len(items) == 0 {
			t.Errorf("%s is empty", path)
		} else if len(was) > 0 {
			checkFields(t, path+"[0]", was[0], items[0])
		}
	}
}

func TestJobsStoredByTheReleaseOpen(t *testing.T) {
	u := newUser(t, twoGPUs(t)...)
	ids, _ := u.sh(t, testenv.Released(t), `set -e
		berth run --detach --mem 1GiB --name first -- echo hello
		berth run --detach -- sh -c 'echo oh >&2; exit 3'`)
	ids = strings.Join(strings.Fields(ids), " ")
	// The fields that the release printed.
	type listing struct {
		Jobs []struct {
			ID, Name, Log             string
			Status                    int
			Devices                   []string
			Submitted, Started, Ended string
		}
	}
	open := func(berth string) (jobs listing, logs string) {
		out, status := u.sh(t, berth, "berth wait --json "+ids)
		if err := json.Unmarshal([]byte(out), &jobs); err != nil || status != 3 || len(jobs.Jobs) != 2 {
			t.Fatalf("%s wait gave %d and\n%s", berth, status, out)
		}
		logs, _ = u.sh(t, berth, "for id in "+ids+"; do berth logs $id; done")
		return jobs, logs
	}
	oldJobs, oldLogs := open(testenv.Released(t))
	if jobs, logs := open(testenv.Berth(t)); !reflect.DeepEqual(jobs, oldJobs) || logs != oldLogs {
		t.Errorf("the release gave\n%+v\n%s\nand today's gives\n%+v\n%s", oldJobs, oldLogs, jobs, logs)
	}

	running, _ := u.sh(t, testenv.Released(t), `berth run --detach --mem 1GiB -- sleep 600`)
	if _, status := u.sh(t, testenv.Berth(t), "id="+running+"berth cancel $id && berth wait $id"); status != 143 {
		t.Errorf("cancelling the release's running job gave %d", status)
	}
}
