package childenv

import (
	"path"
	"slices"
	"strings"
)

// wrappers are programs that run a command given among their arguments.
var wrappers = []string{
	"apptainer", "bash", "conda", "dash", "env", "mamba", "micromamba", "nice", "nohup", "numactl",
	"pixi", "poetry", "sh", "singularity", "stdbuf", "taskset", "time", "timeout", "uv", "zsh",
}

// isTorchrun reports whether argv starts torchrun: by name, as a Python module,
// or through a wrapper. Each of its workers would inherit a thread count meant
// for them all.
func isTorchrun(argv []string) bool {
	if len(argv) > 0 && slices.Contains(wrappers, path.Base(argv[0])) {
		// The words of a shell's -c count as arguments.
		argv = strings.FieldsFunc(strings.Join(argv, " "), func(c rune) bool { return strings.ContainsRune(" \t\n;&|()'\"", c) })
		for i := range argv {
			if startsTorchrun(argv[i:]) {
				return true
			}
		}
	}
	return startsTorchrun(argv)
}

func startsTorchrun(argv []string) bool {
	if len(argv) == 0 {
		return false
	}
	program := path.Base(argv[0])
	if !strings.HasPrefix(program, "python") {
		return program == "torchrun"
	}
	for i := 1; i < len(argv); i++ {
		switch arg := argv[i]; {
		case arg == "-W" || arg == "-X":
			i++ // these options take a value
		case strings.HasSuffix(arg, "torch.distributed.run"), strings.HasSuffix(arg, "torch.distributed.launch"):
			return true
		case !strings.HasPrefix(arg, "-"):
			return path.Base(arg) == "torchrun"
		}
	}
	return false
}
