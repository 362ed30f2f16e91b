package proc

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

// shell starts a script that ends when its input does, and waits for its first line.
func shell(t *testing.T, script string, attr *syscall.SysProcAttr) (cmd *exec.Cmd, line string) {
	t.Helper()
	cmd = exec.Command("sh", "-c", script)
	cmd.SysProcAttr = attr
	in, _ := cmd.StdinPipe()
	out, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil && attr != nil {
		t.Skipf("cannot make a PID namespace: %v", err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _, _ = in.Close(), cmd.Process.Kill(), cmd.Wait() })
	line, err := bufio.NewReader(out).ReadString('\n')
	if err != nil {
		t.Fatal(err)
	}
	return cmd, line
}

func TestLifeOfAProcess(t *testing.T) {
	cmd, _ := shell(t, "echo; read x", nil)
	id := Identify(cmd.Process.Pid)
	if info, ok := Find(id); !ok || info.Parent != os.Getpid() || info.Name != "sh" || info.Stopped {
		t.Fatalf("found %+v, %v", info, ok)
	}
	if uid, ok := Owner(id.PID); !ok || uid != os.Getuid() {
		t.Errorf("the owner is %d, %v", uid, ok)
	}
	for _, other := range []ID{{}, {id.PID, id.Start + 1, id.NS}, {id.PID, id.Start, id.NS + 1}, {-1, id.Start, id.NS}} {
		if _, ok := Find(other); ok {
			t.Errorf("%+v was taken for %+v", other, id)
		}
	}
	_ = cmd.Process.Signal(syscall.SIGSTOP)
	testenv.Eventually(t, "it to stop", func() bool { info, _ := Find(id); return info.Stopped })
	_ = cmd.Process.Kill()
	testenv.Eventually(t, "a zombie to count as gone", func() bool { _, ok := Find(id); return !ok })
}

func TestTree(t *testing.T) {
	cmd, line := shell(t, `sh -c 'echo $$; read x'; true`, nil)
	top, below := cmd.Process.Pid, 0
	if _, err := fmt.Sscan(line, &below); err != nil {
		t.Fatal(err)
	}
	if got := Tree(top, nil); !slices.Equal(got, []int{top, below}) {
		t.Errorf("the tree is %v; want %d and %d", got, top, below)
	}
	if got := Tree(top, func(pid int) bool { return pid == below }); len(got) != 1 {
		t.Errorf("the pruned tree is %v", got)
	}
	if got := childrenByScan()(top); !slices.Equal(got, []int{below}) {
		t.Errorf("a scan finds the children %v; want %d", got, below)
	}
}

func TestFindInAContainer(t *testing.T) {
	cmd, _ := shell(t, "echo; read x", &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID})
	var ns syscall.Stat_t
	if err := syscall.Stat(path(cmd.Process.Pid, "ns/pid"), &ns); err != nil {
		t.Fatal(err)
	}
	inside := ID{PID: 1, Start: Identify(cmd.Process.Pid).Start, NS: ns.Ino}
	if info, ok := Find(inside); !ok || info.PID != cmd.Process.Pid {
		t.Errorf("found %+v, %v; want pid %d", info, ok, cmd.Process.Pid)
	}
}

// A data loader's workers share their parent's pages.
func TestForkedPagesCountOnce(t *testing.T) {
	const held = 16 << 20
	cmd, _ := shell(t, `x=$(head -c 16777216 /dev/zero | tr '\0' x); ( ( (echo; read y); true); true); true`, nil)
	tree := Tree(cmd.Process.Pid, nil)
	one, _, _ := Memory(tree[:1])
	least, most, ok := Memory(tree)
	if !ok || len(tree) < 3 || one < held/2 || least < one || least > one+held/2 || most < 2*held {
		t.Errorf("%d processes that share %d bytes hold from %d to %d, %v", len(tree), one, least, most, ok)
	}
}

func TestBefore(t *testing.T) {
	q := Info{PID: 32767, Start: 5}
	for p, want := range map[Info]bool{{PID: 32767, Start: 4}: true, {PID: 32760, Start: 5}: true, q: false, {PID: 300, Start: 5}: false, {PID: 32760, Start: 6}: false} {
		if p.Before(q) != want {
			t.Errorf("%+v is before %+v: want %v", p, q, want)
		}
	}
}

func TestAwkwardName(t *testing.T) {
	got, ok := parseStat([]byte("41 (a) Z 9 (b\n) T 7 41 41 0 -1 4194304 1 0 0 0 0 0 0 0 20 0 1 0 8821 0 0\n"))
	if want := (Info{PID: 41, Parent: 7, Start: 8821, Name: "a) Z 9 (b\n", Stopped: true}); !ok || got != want {
		t.Errorf("got %+v, %v; want %+v", got, ok, want)
	}
}

func FuzzParseStat(f *testing.F) {
	f.Add([]byte("1 (init) S 0 1 1 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 5 0"))
	f.Fuzz(func(t *testing.T, line []byte) {
		if info, _ := parseStat(line); info.PID < 0 || info.Parent < 0 || number(field(line, "Uid")) < 0 {
			t.Fatalf("%q gave %+v", line, info)
		}
	})
}
