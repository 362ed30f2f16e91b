package ledger

import (
	"bufio"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/system/proc"
)

// Newcomers fail cleanly, the holder is unharmed, and the waiter still gets its turn.
func TestFullDisk(t *testing.T) {
	disk := t.TempDir()
	if err := unix.Mount("tmpfs", disk, "tmpfs", 0, "size=256k"); err != nil {
		t.Skipf("cannot mount a small disk: %v", err)
	}
	t.Cleanup(func() { check(t, unix.Unmount(disk, unix.MNT_DETACH)) })
	l := New(filepath.Join(disk, "ledger"), nil)
	r := Request{Devices: gpus(24 * GiB), Bytes: 20 * GiB}
	holder := take(t, l, r)
	done := enqueue(t.Context(), t, l, r)
	before := files(t, l)
	if os.WriteFile(filepath.Join(disk, "filler"), make([]byte, MiB), 0o644) == nil {
		t.Fatal("the disk did not fill")
	}
	if _, err := l.Acquire(t.Context(), r); !errors.Is(err, unix.ENOSPC) || !strings.Contains(err.Error(), EnvDir) {
		t.Errorf("a newcomer got %v; want the cause and the remedy", err)
	}
	if after := files(t, l); !reflect.DeepEqual(after, before) {
		t.Errorf("the files were %q and are %q", before, after)
	}
	wantAvailable(t, l, r.Devices, 4*GiB)
	holder.Release()
	o := await(t, done)
	check(t, o.err)
	o.lease.Release()
}

// The use of host memory is that of the whole tree, and a unified GPU shares it.
func TestHostMemoryOfATree(t *testing.T) {
	memory := func() (int64, int64, error) { return GiB, GiB, nil }
	devices := []Device{{UUID: "host", Name: "cpu", Host: true, Memory: memory}, {UUID: "GPU-0", Name: "cuda:0", Unified: true, Memory: memory}}
	l := newLedger(t)
	lease := take(t, l, Request{Devices: devices[:1], Bytes: 512 * MiB})
	wantAvailable(t, l, devices[1:], 512*MiB)

	// dd fills its buffer, and then stays blocked on a pipe that nobody drains.
	cmd := exec.Command("sh", "-c", "dd if=/dev/zero bs=64M count=1 iflag=fullblock; true")
	out, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	defer func() { _, _ = out.Close(), cmd.Wait() }()
	check(t, lease.SetChild(cmd.Process.Pid))
	_, err = bufio.NewReader(out).ReadByte()
	check(t, err)

	if used := lease.Sample()[0].Used; used < 60*MiB || used > 96*MiB {
		t.Errorf("the tree uses %d bytes; want about 64 MiB", used)
	}
	for _, u := range survey(t, l, devices).Devices {
		if promised := u.Free - u.Available; promised < 416*MiB || promised > 452*MiB {
			t.Errorf("%s has %d bytes promised; want about 512 less 64 MiB", u.Name, promised)
		}
	}
}

// A container's job may have the number that the host gives to a stranger.
func TestForeignPIDsEarnNoCredit(t *testing.T) {
	pid, _ := idle(t)
	for _, p := range withoutForeignPIDs([]driver.Process{{PID: pid, Bytes: GiB}, {PID: 1 << 28, Bytes: GiB}}) {
		if p.PID != 0 || p.Bytes != GiB {
			t.Errorf("got %+v; want the bytes without the pid", p)
		}
	}

	l := newLedger(t)
	cards, devices := newCards(24 * GiB)
	lease := take(t, l, Request{Devices: devices, Bytes: 8 * GiB})
	check(t, lease.update(func(r *record) {
		r.Child = proc.Identify(pid)
		r.Child.NS++
		r.Owner = r.Child
	}))
	cards[0].set(pid, 6*GiB)
	wantAvailable(t, l, devices, 10*GiB)
}
