//go:build !berth_static

package doctor

import (
	"strings"
	"testing"
)

func TestExplainVisible(t *testing.T) {
	for _, c := range []struct {
		list    string
		visible int
		status  Status
		want    string
	}{
		{"2,0", 2, OK, `"2,0" shows 2 of 3 devices`},
		{"0,1,", 2, OK, "shows 2 of 3"},
		{"", 0, OK, "shows 0 of 3"},
		{"-1", 0, OK, "shows 0 of 3"},
		{"NoDevFiles", 0, OK, "shows 0 of 3"},
		{"0,7,1", 1, Warn, `cannot use "7"`},
		{"all", 0, Warn, `cannot use "all"`},
		{",", 0, Warn, `cannot use ""`},
		{`"0,1"`, 0, Warn, `cannot use "\"0"`},
		{"1,0,1", 0, Warn, `"1" is there twice`},
		{"0,GPU-a1", 1, Warn, "do not mix"},
		{"GPU-a1,GPU-zz", 1, Warn, `cannot use "GPU-zz"`},
	} {
		if f := explainVisible(c.list, c.visible, 3); f.Status != c.status || !strings.Contains(f.Detail, c.want) || (f.Fix != "") != (c.status == Warn) {
			t.Errorf("%q: %+v; want %s, %q", c.list, f, c.status, c.want)
		}
	}
}

func TestSharingPIDsIsAdvisedOnlyForOldDrivers(t *testing.T) {
	for version, advised := range map[string]bool{"": false, "525.60.13": true, "535.104.05": true, "535.129.03": false, "570.86.15": false} {
		if f := explainNamespace(false, version); (f.Status == Warn) != advised || strings.Contains(f.Fix, "--pid=host") != advised {
			t.Errorf("driver %q: %+v", version, f)
		}
		if f := explainNamespace(true, version); f.Status != OK {
			t.Errorf("driver %q on the host: %+v", version, f)
		}
	}
}
