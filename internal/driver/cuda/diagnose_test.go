package cuda

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"testing"
	"testing/fstest"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/driver"
)

func TestMachinesOnWhichNeitherLibraryFindsACard(t *testing.T) {
	t.Setenv(containerVariable, "")
	const module, docker, node = "sys/module/nvidia/version", ".dockerenv", "dev/nvidia0"
	for _, c := range []struct {
		name   string
		class  string // of the one NVIDIA device on the bus
		owner  string
		files  []string
		access error
		broken bool
		want   string
	}{
		{"a login node", "", "", nil, unix.ENOENT, false, "finds no card"},
		{"a card's audio alone", "0x040300", "", nil, unix.ENOENT, false, "finds no card"},
		{"a host of virtual machines", "0x030200", "vfio-pci", nil, unix.ENOENT, false, "finds no card"},
		{"a kernel upgrade", "0x030200", "", nil, unix.ENOENT, true, "kernel module is not loaded"},
		{"nouveau", "0x030000", "nouveau", nil, unix.ENOENT, true, "nouveau"},
		{"a container without a GPU", "0x030200", "nvidia", []string{module, docker}, unix.ENOENT, false, "--gpus all"},
		{"the same on a broken host", "0x030200", "", []string{docker}, unix.ENOENT, false, "--gpus all"},
		{"a cgroup without a GPU", "0x030200", "nvidia", []string{module, node}, unix.EPERM, false, "for this process"},
		{"a user outside the group", "0x030200", "nvidia", []string{module, node}, unix.EACCES, true, "join the group"},
		{"a card that does not start", "0x030200", "nvidia", []string{module, node}, nil, true, "dmesg"},
	} {
		root := fstest.MapFS{}
		for _, name := range c.files {
			root[name] = &fstest.MapFile{}
		}
		const slot = "sys/bus/pci/devices/0000:01:00.0/"
		root[slot+"vendor"] = &fstest.MapFile{Data: []byte("0x10de\n")}
		root[slot+"class"] = &fstest.MapFile{Data: []byte(c.class + "\n")}
		if c.owner != "" {
			root[slot+"driver"] = &fstest.MapFile{Data: []byte("../../drivers/" + c.owner), Mode: fs.ModeSymlink}
		}
		err := new(machine).explainUnlistedCards(readSystem(root, func(string) error { return c.access }))
		if errors.Is(err, driver.ErrAbsent) == c.broken || !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%s: %v; want %q, broken: %v", c.name, err, c.want, c.broken)
		}
	}
}

func FuzzView(f *testing.F) {
	f.Add("1gpu2, 2,GPU-a0")
	f.Fuzz(func(t *testing.T, list string) {
		v := view{restricted: true, list: list}
		if v.hidesAll() && v.number(0) >= 0 {
			t.Errorf("%q hides every card and selects card %d", list, v.number(0))
		}
	})
}

func FuzzRecord(f *testing.F) {
	f.Add([]byte(`{"Version":1,"Answer":{"Cards":[{"UUID":"a0"}]}}`))
	f.Add([]byte(`{"Version":2}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, ok := decodeRecord(data); ok && !strings.Contains(string(data), "1") {
			t.Errorf("%q has no version and was believed", data)
		}
	})
}
