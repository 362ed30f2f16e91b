package proc

import (
	"os"
	"os/exec"
	"strconv"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

func TestFindCommand(t *testing.T) {
	entry := "PROC_TEST=" + strconv.Itoa(os.Getpid())
	since := Now()
	cmd := exec.Command("sleep", "600")
	cmd.Env = []string{entry}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = cmd.Process.Kill() }()
	testenv.Eventually(t, "the command", func() bool { return len(WithVariable(entry)) == 1 })

	if p, certain, _ := FindCommand(os.Getuid(), since, entry); !certain || p.ID() != Identify(cmd.Process.Pid) {
		t.Errorf("got %+v, certain %v; want pid %d", p, certain, cmd.Process.Pid)
	}
	if _, certain, _ := FindCommand(os.Getuid()+1, since, entry); certain {
		t.Error("another user's process was taken for the command")
	}
	if _, certain, _ := FindCommand(os.Getuid(), Now()+1, entry); certain {
		t.Error("an older process was taken for the command")
	}
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
	if found := WithVariable(entry); found != nil {
		t.Errorf("after its end, found %v", found)
	}
}
