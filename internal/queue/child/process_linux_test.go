package child

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

const ctrlC, ctrlZ, ctrlBackslash = "\x03", "\x1a", "\x1c"

func got(sig syscall.Signal) string { return fmt.Sprintf("[got %d]", sig) }

func needSenders(t *testing.T) {
	if len(platformFatal) == 0 {
		t.Skipf("signals carry no sender on %s", runtime.GOARCH)
	}
}

func TestEachSignalArrivesOnce(t *testing.T) {
	needSenders(t)
	sigs := slices.Concat(fatal, faults, stops, []syscall.Signal{syscall.SIGWINCH, syscall.SIGCONT})
	line := `exec "$T" wrap "$T" probe`
	for _, sig := range sigs {
		line += fmt.Sprintf(" %d", sig)
	}
	sigs = slices.DeleteFunc(sigs, func(sig syscall.Signal) bool { return sig == marker })
	for name, tty := range map[string]bool{"terminal": onTerminal, "pipes": onPipes} {
		t.Run(name, func(t *testing.T) {
			s := start(t, tty, line)
			_, wrapper := s.pids()
			s.expect("[ready]", 1)
			for _, sig := range sigs {
				check(t, syscall.Kill(wrapper, sig))
				s.expect(got(sig), 1)
			}
			s.settle(wrapper)
			for _, sig := range sigs {
				s.expect(got(sig), 1)
			}
			s.send("exit\n")
			s.expectStatus(7)
		})
	}
}

func TestASignalToTheGroupArrivesOnce(t *testing.T) {
	needSenders(t)
	for _, group := range []string{"", "own-group"} {
		s := start(t, onPipes, `exec "$T" wrap "$T" probe 2 10 15 64 `+group)
		_, wrapper := s.pids()
		s.expect("[ready]", 1)
		s.settle(wrapper) // and so the witness is there
		for round := 1; round <= 6; round++ {
			target := -wrapper
			if round%3 == 0 {
				target = wrapper
			}
			sigs := []syscall.Signal{syscall.SIGINT, syscall.SIGUSR1, syscall.SIGTERM}
			for _, sig := range sigs {
				check(t, syscall.Kill(target, sig))
			}
			for _, sig := range sigs {
				s.expect(got(sig), round)
			}
			s.settle(wrapper)
			for _, sig := range sigs {
				s.expect(got(sig), round)
			}
		}
	}
}

func TestLeftovers(t *testing.T) {
	s := start(t, onPipes, `tail -f /dev/null & exec "$T" wrap sh -c 'sleep 1000 & until grep -q sleep /proc/$!/comm; do :; done'`)
	s.expectStatus(0)
	s.expect("[left sleep]", 1)
	s.expect("[left ", 1)
}

func TestASecondCommandIgnoresWhatTheFirstDid(t *testing.T) {
	needSenders(t)
	s := start(t, onPipes, `trap '' HUP TSTP; AGAIN=1 exec "$T" wrap grep SigIgn /proc/self/status`)
	s.expect("SigIgn", 2)
	masks := regexp.MustCompile(`SigIgn:.*`).FindAllString(s.String(), -1)
	if masks[0] != masks[1] {
		t.Errorf("the commands have %q", masks)
	}
}

func TestKeysArriveOnce(t *testing.T) {
	needSenders(t)
	for _, group := range []string{"", "own-group"} {
		s := shell(t, `"$T" wrap "$T" probe 2 3 20 28 64 `+group)
		_, wrapper := s.pids()
		s.expect("[ready]", 1)
		for round := 1; round <= 3; round++ {
			for key, sig := range map[string]syscall.Signal{ctrlC: syscall.SIGINT, ctrlBackslash: syscall.SIGQUIT, ctrlZ: syscall.SIGTSTP} {
				s.send(key)
				s.expect(got(sig), round)
				s.settle(wrapper) // and so the wrapper is awake: its job caught Ctrl-Z
				s.expect(got(sig), round)
			}
		}
		conn, err := s.in.SyscallConn()
		check(t, err)
		check(t, conn.Control(func(fd uintptr) {
			check(t, unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: 50, Col: 132}))
		}))
		s.expect(got(syscall.SIGWINCH), 1)
		s.settle(wrapper)
		s.expect(got(syscall.SIGWINCH), 1)
	}
}

func TestCtrlZAndFg(t *testing.T) {
	for name, line := range map[string]string{
		"alone":       `"$T" wrap "$T" probe`,
		"in a script": `sh -c '"$T" wrap "$T" probe; exit $?'`,
		"in a pipe":   `set -o pipefail; "$T" wrap "$T" probe | cat`,
	} {
		t.Run(name, func(t *testing.T) {
			s := shell(t, line)
			job, wrapper := s.pids()
			s.expect("[ready]", 1)
			for round := 1; round <= 3; round++ {
				s.send(ctrlZ)
				s.expect("[prompt 148]", round)
				expectStopped(t, job, true)
				expectStopped(t, wrapper, true)
				s.send("fg\nhello\n")
				s.expect("[read hello]", round)
				expectStopped(t, wrapper, false)
			}
			s.send("exit\n")
			s.expect("[prompt 7]", 1)
		})
	}
}

func TestJobThatSuspendsItself(t *testing.T) {
	needSenders(t)
	s := shell(t, `"$T" wrap "$T" probe`)
	s.send("suspend self\n")
	s.expect("[prompt 148]", 1)
	s.send("fg\n")
	s.expect("[resumed]", 1)
	s.send("exit\n")
	s.expect("[prompt 7]", 1)
}

func TestReadingInTheBackgroundStops(t *testing.T) {
	s := shell(t, `"$T" wrap sh -c 'until [ -e go ]; do sleep 0.01; done; read x; exit $x' &`)
	job, wrapper := s.pids()
	check(t, os.WriteFile(filepath.Join(s.cmd.Dir, "go"), nil, 0o600))
	expectStopped(t, job, true)
	expectStopped(t, wrapper, true)
	s.send("wait %1\n") // so that bash has seen the stop
	s.expect("[prompt 149]", 1)
	s.send("fg\n9\n")
	s.expect("[prompt 9]", 1)
}

func TestStopAndContinueSentToTheWrapper(t *testing.T) {
	needSenders(t)
	s := shell(t, `"$T" wrap "$T" probe 64 own-group &`)
	job, wrapper := s.pids()
	s.expect("[ready]", 1)
	check(t, syscall.Kill(wrapper, syscall.SIGTSTP))
	expectStopped(t, job, true)
	expectStopped(t, wrapper, true)
	check(t, syscall.Kill(wrapper, syscall.SIGCONT))
	s.settle(wrapper)
}

func TestPausingTheJobAloneLeavesTheWrapperAwake(t *testing.T) {
	s := shell(t, `"$T" wrap "$T" probe`)
	job, _ := s.pids()
	s.expect("[ready]", 1)
	check(t, syscall.Kill(job, syscall.SIGSTOP))
	expectStopped(t, job, true)
	check(t, syscall.Kill(job, syscall.SIGKILL))
	s.expect("[prompt 137]", 1)
}

func TestCtrlCEndsAShellLoop(t *testing.T) {
	for setting, ready := range map[string]string{"": "[job ", "WAIT=1": "[waiting]"} {
		s := shell(t, setting+` bash -c 'for i in 1 2; do "$T" wrap cat; done'`)
		s.expect(ready, 1)
		s.send(ctrlC)
		s.expect("[prompt 130]", 1)
		s.expect(ready, 1)
	}
}

func TestCtrlCJustBeforeTheFork(t *testing.T) {
	needSenders(t)
	s := start(t, onTerminal, `PAUSE_BEFORE_FORK=1 exec "$T" wrap cat`)
	s.expect("[about to fork]", 1)
	s.send(ctrlC)
	s.expectStatus(130)
}

func TestFatalSignalCancelsTheWait(t *testing.T) {
	for _, sig := range []syscall.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGTERM} {
		s := start(t, onPipes, `WAIT=1 exec "$T" wrap cat`)
		s.expect("[waiting]", 1)
		check(t, s.cmd.Process.Signal(syscall.SIGWINCH))
		check(t, s.cmd.Process.Signal(sig))
		s.expectStatus(128 + int(sig))
	}
}

func TestCtrlCLeavesAHungDriverBehind(t *testing.T) {
	t.Parallel()
	s := start(t, onTerminal, `WAIT=hung exec "$T" wrap cat`)
	s.expect("[waiting]", 1)
	s.send(ctrlC)
	s.expectStatus(130)
}

func TestHangupReachesTheJob(t *testing.T) {
	s := start(t, onTerminal, `exec "$T" wrap sleep 1000000`)
	s.pids()
	check(t, s.in.Close())
	s.expectStatus(129)
}

func TestIgnoredSignalsStayIgnored(t *testing.T) {
	needSenders(t)
	s := start(t, onPipes, `trap '' HUP INT TSTP TTOU; exec "$T" wrap cat`)
	job, wrapper := s.pids()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", job))
	check(t, err)
	var mask uint64
	_, rest, _ := strings.Cut(string(status), "SigIgn:\t")
	_, err = fmt.Sscanf(rest, "%x", &mask)
	check(t, err)
	// Signals 32 and up may be left ignored by whatever libc started the tests.
	if want := uint32(1<<(syscall.SIGHUP-1) | 1<<(syscall.SIGINT-1) | 1<<(syscall.SIGTSTP-1) | 1<<(syscall.SIGTTOU-1)); uint32(mask)<<1 != want<<1 {
		t.Errorf("the job ignores %#x; want %#x", mask, want)
	}
	check(t, syscall.Kill(wrapper, syscall.SIGHUP))
	check(t, syscall.Kill(wrapper, syscall.SIGTERM))
	s.expectStatus(143)
}

func TestStatuses(t *testing.T) {
	for _, c := range []struct {
		line   string
		status int
		says   string
	}{
		{`"$T" wrap true`, 0, ""},
		{`"$T" wrap sh -c 'exit 42'`, 42, ""},
		{`"$T" wrap sh -c 'kill -KILL $$'`, 137, ""},
		{`"$T" wrap sh -c 'kill -INT $$'`, 130, ""},
		{`echo seven >f; "$T" wrap sh -c 'cat <&7' 7<f`, 0, "seven"},
		{`"$T" wrap no-such-command`, 127, "command not found"},
		{`"$T" wrap ''`, 127, "command not found"},
		{`"$T" wrap ./missing`, 127, "no such file"},
		{`"$T" wrap 'ls -l'`, 127, "separate words"},
		{`"$T" wrap A=1 true`, 127, "with env"},
		{`: >train.py; "$T" wrap train.py`, 127, `"./train.py"`},
		{`: >f; "$T" wrap ./f`, 126, "chmod +x"},
		{`: >f; PATH=$PWD "$T" wrap f`, 126, "chmod +x"},
		{`: >true; PATH=$PWD:$PATH "$T" wrap true`, 0, ""},
		{`"$T" wrap /`, 126, "is a directory"},
		{`echo 'exit $1' >f; chmod +x f; PATH=. "$T" wrap f 9`, 9, ""},
		{`printf '\177ELF\0\0' >f; chmod +x f; "$T" wrap ./f`, 126, "exec format error"},
		{`echo '#!/no/python -u' >f; chmod +x f; "$T" wrap ./f`, 127, `interpreter "/no/python"`},
		{`echo '#! /usr/bin/env no-python' >f; chmod +x f; "$T" wrap ./f`, 127, `interpreter "no-python"`},
		{`printf '#!/usr/bin/env sh\nexit 3' >f; chmod +x f; "$T" wrap ./f`, 3, ""},
		{`printf '#!/bin/sh\r\n' >f; chmod +x f; "$T" wrap ./f`, 127, "Windows line endings"},
	} {
		t.Run(c.line, func(t *testing.T) {
			s := start(t, onPipes, c.line)
			s.expectStatus(c.status)
			if c.says != "" {
				s.expect(c.says, 1)
			}
		})
	}
}
