package sweep

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/text"
)

// Every job is named, so these are lists and not patterns, which take long to compile.
var (
	shells = strings.Fields("sh bash dash zsh ksh")
	// interpreters, like shells, take the script as their first argument that is not an option.
	interpreters = strings.Fields("python ipython pypy Rscript julia node perl ruby lua")
	// launchers take a script or another command somewhere after arguments of their own.
	launchers = strings.Fields(`accelerate apptainer composer conda deepspeed env exec horovodrun mamba micromamba mpiexec
		mpirun nice nohup numactl papermill pipenv pixi poetry singularity srun stdbuf taskset time timeout torchrun uv xvfb-run`)
	launcherModules = strings.Fields("torch.distributed.run torch.distributed.launch accelerate.commands.launch cProfile pdb")
	scriptEndings   = strings.Fields(".py .sh .bash .R .jl .js .pl .rb .lua .ipynb")

	moduleName = text.Pattern(`^[\pL_][\pL\pN_.]*$`)
)

func isShell(program string) bool { return slices.Contains(shells, program) }

// isInterpreter allows for a version, as in python3.12.
func isInterpreter(program string) bool {
	return isShell(program) || slices.Contains(interpreters, strings.TrimRight(program, "0123456789."))
}

// isScript reports whether a word looks like a script's path, and not like an option or a setting.
func isScript(word string) bool {
	ending := filepath.Ext(word)
	return slices.Contains(scriptEndings, ending) && word != ending && word[0] != '-' && !strings.ContainsAny(word, "= \t\r\n\f")
}

// isCommandOption reports whether an argument is -c, alone or last of several options.
func isCommandOption(arg string) bool {
	return strings.HasSuffix(arg, "c") && strings.TrimRight(arg, "abcdefghijklmnopqrstuvwxyz") == "-"
}

// A Namer finds the script that a command runs in the current folder.
type Namer struct{ files map[string]bool }

// Script returns the base name of the script that args run, or else of the program: train.py
// for "python -u train.py --lr 1". Other users see it, so it is never an argument of the script,
// and of a shell's text it is only ever the name of a script that exists.
func (n *Namer) Script(args []string) string {
	if script := n.find(args); script != "" {
		return filepath.Base(script)
	}
	return filepath.Base(args[0])
}

// find returns the script or module that a command runs, or "".
func (n *Namer) find(args []string) string {
	switch program := filepath.Base(args[0]); {
	case isScript(program):
		return args[0]
	case isInterpreter(program):
		return n.afterInterpreter(program, args[1:])
	case slices.Contains(launchers, program):
		return n.afterLauncher(args[1:])
	}
	return ""
}

func (n *Namer) afterLauncher(args []string) string {
	for i, arg := range args {
		switch {
		case isInterpreter(filepath.Base(arg)):
			return n.afterInterpreter(filepath.Base(arg), args[i+1:])
		case isScript(arg):
			return arg
		case strings.HasPrefix(arg, "./") && n.isProgram(arg):
			return arg
		}
	}
	return ""
}

func (n *Namer) afterInterpreter(program string, args []string) string {
	for i := 0; i < len(args); i++ {
		arg := args[i]
		hasValue := i+1 < len(args)
		switch {
		case isShell(program) && isCommandOption(arg) && hasValue:
			return n.inShellText(args[i+1])
		case arg == "-m" && hasValue && slices.Contains(launcherModules, args[i+1]):
			return n.afterLauncher(args[i+2:])
		case arg == "-m" && hasValue && moduleName().MatchString(args[i+1]):
			return args[i+1]
		case arg == "-X" || arg == "-W" || arg == "-o":
			i++
		case arg == "-" || isCommandOption(arg) || (arg == "-e" && !isShell(program)):
			return "" // the program is in the arguments, or the input
		case strings.HasPrefix(arg, "-"):
		case isScript(arg) || n.exists(arg):
			return arg
		default:
			return ""
		}
	}
	return ""
}

func (n *Namer) inShellText(line string) string {
	for command := range strings.FieldsFuncSeq(line, func(r rune) bool { return strings.ContainsRune(";&|()\n", r) }) {
		words := strings.Fields(command)
		for len(words) > 0 && strings.Contains(words[0], "=") {
			words = words[1:]
		}
		if len(words) == 0 {
			continue
		}
		if script := n.find(words); script != "" && n.exists(script) {
			return script
		}
	}
	return ""
}

// exists remembers its answers, since the lines of a sweep mostly name the same script.
func (n *Namer) exists(path string) bool {
	if n.files == nil {
		n.files = map[string]bool{}
	}
	if _, known := n.files[path]; !known {
		info, err := os.Stat(path)
		n.files[path] = err == nil && info.Mode().IsRegular()
	}
	return n.files[path]
}

func (n *Namer) isProgram(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0
}
