package ckpt

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

func FuzzContent(f *testing.F) {
	f.Add(testenv.Must(os.ReadFile("testdata/lightning.ckpt")))
	f.Add([]byte("\x80\x02}q\x00(Vmodel\nh\x00Vopt\nh\x00u."))
	f.Add([]byte("cm\nC\n(tR(Vstorage_data\n(I1\ncm\nC\n(tR(Vrelative_path\nVa\nVoffset\nI0\ndbddb."))
	f.Add([]byte(`{"a": ["\"", NaN]}`))
	path := filepath.Join(f.TempDir(), dcpMarker)
	f.Fuzz(func(t *testing.T, data []byte) {
		_, flaw := checkContent(io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data))), ".pt", true)
		if flaw == nil && isZeros(data) {
			t.Error("zeros passed")
		}
		if err := os.WriteFile(path, data, 0o666); err != nil {
			t.Fatal(err)
		}
		checkJSON(path, int64(len(data)))
		checkDCP(filepath.Dir(path), listing{}, true)
	})
}

// The pattern that is offered for a name must pick that name.
func FuzzNames(f *testing.F) {
	f.Add("mp_rank_01_002", "model-00002-of-00003.bin")
	f.Add("loss=0.5[a]*", "world_size_2_rank_1")
	f.Fuzz(func(t *testing.T, a, b string) {
		checkNumbering([]string{a, b})
		generalPath(a, b)
		if a == "" || strings.Contains(a, "/") || a[0] == '.' || strings.ToValidUTF8(a, "") != a {
			return
		}
		if match, err := newMatcher([]string{globOf(a)}); err != nil || !match.matches(".", a) {
			t.Errorf("%q does not pick %q: %v", globOf(a), a, err)
		}
	})
}
