package tensorfile_test

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/system/diskfile"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/tensorfile"
)

// evict drops a file from the page cache, from an offset on.
func evict(path string, offset int64) {
	file := testenv.Must(os.Open(path))
	check(errors.Join(file.Sync(), unix.Fadvise(int(file.Fd()), offset, 0, unix.FADV_DONTNEED), file.Close()))
}

func isCold(path string, offset int64) bool {
	file := testenv.Must(diskfile.Open(path))
	defer file.Close()
	return file.IsCold(offset, 1<<20)
}

func TestColdLoad(t *testing.T) {
	model := map[string]berth.Array{"wide": {DType: berth.Complex128, Shape: []int{300_001}, Data: noise(16 * 300_001).Data}}
	for i := range 40 {
		model[fmt.Sprint(i)] = noise(i * i * i * i * i / 50) // from nothing to 2 MiB, at odd offsets
	}
	path := saved(t, "a.npz", model)
	want := streamed(open(t, path))
	if evict(path, 0); !isCold(path, 16<<20) {
		t.Skip("the temporary folder has no direct I/O, or keeps its files in memory")
	}
	all := ways(t)
	for _, way := range []string{"host", "GPU"} {
		for _, cached := range []int64{0, 9 << 20} {
			f := open(t, path)
			testenv.Must(f.Verify(t.Context())) // caches it all
			evict(path, cached)
			sameFacts(t, way, testenv.Must(all[way](f)), want)
			if !isCold(path, 16<<20) {
				t.Errorf("%s: the load went through the page cache", way)
			}
		}
	}

	file := testenv.Must(os.OpenFile(path, os.O_WRONLY, 0))
	testenv.Must(file.WriteAt([]byte("damage"), 16<<20))
	check(file.Close())
	f := open(t, path)
	evict(path, 0)
	_, err := all["host"](f)
	wantError(t, err, tensorfile.ErrChecksum, `"wide"`)
}
