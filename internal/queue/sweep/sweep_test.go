package sweep

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"
)

func TestExpand(t *testing.T) {
	for _, c := range []struct {
		command, name string
		params        []string
		want          string // the jobs, or a part of the error
	}{
		{"t {lr} {s}", "n{s}", []string{"lr=1,2", "s=a,b"}, "[{na [t 1 a]} {nb [t 1 b]} {na [t 2 a]} {nb [t 2 b]}]"},
		{"t {a}{b}", "", []string{"a={b}", "b=$(x);'"}, "[{ [t {b}$(x);']}]"},
		{`t {"k":{a}} ${HOME} {} {other} {{a}}`, "", []string{"a=1"}, `[{ [t {"k":1} ${HOME} {} {other} {1}]}]`},
		{"t {a}", "", []string{" a = 1, 2 "}, "[{ [t 1]} { [t 2]}]"},
		{"t {a}", "", []string{`a=[1,2],x\,y,k=v`}, "[{ [t [1,2]]} { [t x,y]} { [t k=v]}]"},
		{"t {a}", "", []string{"a=:(,:)x)"}, "[{ [t :(]} { [t :)x)]}]"},
		{"t", "r{i}", []string{"i=1,2"}, "[{r1 [t]} {r2 [t]}]"},
		{"t {a}", "", nil, "[{ [t {a}]}]"},
		{"t {rl}", "", []string{"lr=1"}, "has {rl}, but no {lr}"},
		{"t {sead}", "r{seed}", []string{"seed=1"}, "has {sead}"},
		{"t", "", []string{"lr=1"}, "write {lr}"},
		{"t ${lr}", "", []string{"lr=1"}, "without the $"},
		{"t {a}", "", []string{"a=1", "a=2"}, "twice"},
		{"t {a}", "", []string{"a=1,"}, "empty value"},
		{"t {a}", "", []string{"a"}, "must be a name"},
		{"t {a}", "", []string{"{a}=1"}, "must be a name"},
		{"t {a}{b}", "", []string{"a=1" + strings.Repeat(",1", 1000), "b=1" + strings.Repeat(",1", 99)}, "more than 100000"},
	} {
		jobs, err := Expand([][]string{strings.Fields(c.command)}, c.name, c.params)
		if got := fmt.Sprint(jobs); got != c.want && (err == nil || !strings.Contains(err.Error(), c.want)) {
			t.Errorf("%s with %.40q gave %s, %v; want %s", c.command, c.params, got, err, c.want)
		}
	}
}

func TestAProductThatOverflowsIsRefused(t *testing.T) {
	var command, params []string
	for i := range 70 {
		command = append(command, fmt.Sprintf("{p%d}", i))
		params = append(params, fmt.Sprintf("p%d=0,1", i))
	}
	if _, err := Expand([][]string{command}, "", params); err == nil {
		t.Error("2^70 jobs were accepted")
	}
}

func TestRead(t *testing.T) {
	const clean = "echo é # kept\nb | c\n"
	want := []string{"echo é # kept", "b | c"}
	wide := "\xff\xfe"
	for _, unit := range utf16.Encode([]rune(strings.ReplaceAll(clean, "\n", "\r\n"))) {
		wide += string([]byte{byte(unit), byte(unit >> 8)})
	}
	for _, file := range []string{
		clean, wide, "\ufeff" + clean, clean + "\x1a", strings.TrimSpace(clean),
		strings.ReplaceAll(clean, "\n", "\r\n"), strings.ReplaceAll(clean, "\n", "\r"),
		"#!/bin/sh\n\n  echo é # kept \t\n \t# no \\\n\u00a0\nb | \\\r\nc\n",
	} {
		commands, err := Read(strings.NewReader(file))
		var got []string
		for _, args := range commands {
			got = append(got, args[2])
		}
		if err != nil || !slices.Equal(got, want) {
			t.Errorf("%q gave %q, %v", file, got, err)
		}
	}
	for file, want := range map[string]string{
		"# nothing\n":                    "no command",
		"a\nb\x00\n":                     "line 2 is not text",
		"a \\\n":                         "ends in a backslash",
		strings.Repeat("x", 200<<10):     "longer than",
		strings.Repeat("a\n", MaxJobs+1): "more than 100000",
	} {
		if _, err := Read(strings.NewReader(file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q gave %v; want %q", file, err, want)
		}
	}
}

func FuzzSweep(f *testing.F) {
	f.Add("echo {a} \\\n b\r\n# c", `a=1,[2,3],\,`)
	f.Fuzz(func(t *testing.T, file, param string) {
		commands, err := Read(strings.NewReader(file))
		if err != nil {
			return
		}
		for _, args := range commands {
			if args[2] == "" || strings.ContainsAny(args[2], "\r\n\x00") {
				t.Fatalf("a command is %q", args[2])
			}
		}
		if jobs, err := Expand(commands, "", []string{param}); err == nil && len(jobs)%len(commands) != 0 {
			t.Fatalf("%d commands made %d jobs", len(commands), len(jobs))
		}
	})
}

func TestScript(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, name := range []string{"train.py", "secret.py", "tool"} {
		if err := os.WriteFile(name, nil, 0o700); err != nil {
			t.Fatal(err)
		}
	}
	for command, want := range map[string]string{
		"python|-u|-W|ignore|src/fit.py|secret.py":                    "fit.py",
		"/opt/bin/python3.12|tool|secret.py":                          "tool",
		"python|-m|pkg.train|secret.py":                               "pkg.train",
		"python|-m|torch.distributed.run|--nproc-per-node|2|train.py": "train.py",
		"python|-c|secret|secret.py":                                  "python",
		"python|-|secret.py":                                          "python",
		"python|secret":                                               "python",
		"torchrun|--nproc-per-node|2|train.py":                        "train.py",
		"env|TOKEN=secret.py|uv|run|python|train.py":                  "train.py",
		"timeout|5|./tool|secret.py":                                  "tool",
		"bash|-e|run.sh|secret":                                       "run.sh",
		"bash|-lc|cd . && TOKEN=secret python train.py --key secret":  "train.py",
		"sh|-c|cat secret.py":                                         "sh",
		"sh|-c|echo 'a; python not-a-file.py'":                        "sh",
		"sh|-c|secret":                                                "sh",
		"./run.sh|secret":                                             "run.sh",
		"cat|secret.py":                                               "cat",
	} {
		if got := new(Namer).Script(strings.Split(command, "|")); got != want {
			t.Errorf("%s is named %q; want %q", command, got, want)
		}
	}
}
