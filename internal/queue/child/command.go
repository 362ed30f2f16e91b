package child

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// The statuses of a shell for a command that did not start.
const (
	StatusCannotRun = 126
	StatusNotFound  = 127
)

// A StartError says why a command cannot start.
type StartError struct {
	Status int // StatusCannotRun or StatusNotFound
	Reason string
}

func (e *StartError) Error() string { return e.Reason }

// A Command is a program that was found, with its arguments.
type Command struct {
	path string
	args []string
}

// defaultPath is searched when PATH is unset, as by execvp.
const defaultPath = "/usr/local/bin:/usr/bin:/bin"

// Find looks args[0] up as a shell would, so that a command that cannot start
// is known before any waiting. The error is a [*StartError].
func Find(args []string) (Command, error) {
	path, err := search(args[0])
	if err == nil {
		err = checkInterpreter(path)
	}
	return Command{path, args}, err
}

func search(name string) (string, error) {
	if strings.Contains(name, "/") {
		if err := executable(name); err != nil {
			return "", cannotStart(name, err)
		}
		return name, nil
	}
	dirs, ok := os.LookupEnv("PATH")
	if !ok {
		dirs = defaultPath
	}
	var refused error
	for dir := range strings.SplitSeq(dirs, ":") {
		path := "./" + name
		if dir != "" {
			path = dir + "/" + name
		}
		err := executable(path)
		if err == nil {
			return path, nil
		}
		if errors.Is(err, errNotExecutable) && refused == nil {
			refused = cannotStart(path, err)
		}
	}
	if refused != nil {
		return "", refused
	}
	hint := ""
	if info, err := os.Stat(name); err == nil && !info.IsDir() {
		hint = fmt.Sprintf("; for the file in this directory, write %q or name its interpreter first", "./"+name)
	} else if strings.ContainsAny(name, " \t") {
		hint = "; give the command and its arguments as separate words, or use sh -c"
	} else if strings.Contains(name, "=") {
		hint = "; set variables before berth, or start the command with env"
	} else if strings.HasPrefix(name, "\u2013") || strings.HasPrefix(name, "\u2014") {
		hint = "; it starts with a long dash, which a word processor makes of two hyphens, so type -- instead"
	}
	return "", &StartError{StatusNotFound, fmt.Sprintf("%q: command not found%s", name, hint)}
}

var errNotExecutable = errors.New("permission denied; make it executable with chmod +x, or name its interpreter first")

func executable(path string) error {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return errors.Unwrap(err) // the path is named by the caller
	case info.IsDir():
		return syscall.EISDIR
	case !info.Mode().IsRegular() || unix.Access(path, unix.X_OK) != nil:
		return errNotExecutable
	}
	return nil
}

// checkInterpreter catches a script whose first line names a missing program,
// which the kernel would report as a missing script.
func checkInterpreter(path string) error {
	line, ok := bytes.CutPrefix(firstLine(path), []byte("#!"))
	words := strings.FieldsFunc(string(line), func(r rune) bool { return r == ' ' || r == '\t' })
	if !ok || len(words) == 0 {
		return nil
	}
	interpreter := words[0]
	err := executable(interpreter)
	if err == nil && isEnvOfProgram(words) {
		interpreter = words[1]
		if _, missing := search(interpreter); missing != nil {
			err = fs.ErrNotExist
		}
	}
	if err == nil {
		return nil
	}
	if strings.HasSuffix(interpreter, "\r") {
		err = fmt.Errorf("%w; the script has Windows line endings, so convert them to LF", err)
	}
	return cannotStart(path, fmt.Errorf("its interpreter %q: %w", interpreter, err))
}

// isEnvOfProgram reports whether the words of a #! line are env and a program, with no option or variable.
func isEnvOfProgram(words []string) bool {
	return len(words) == 2 && filepath.Base(words[0]) == "env" && words[1][0] != '-' && !strings.Contains(words[1], "=")
}

// firstLine returns as much of a file's first line as the kernel looks at.
func firstLine(path string) []byte {
	f, err := os.Open(path)
	if err != nil {
		return nil // a program need not be readable
	}
	defer f.Close()
	head := make([]byte, 256)
	n, _ := f.Read(head)
	line, _, _ := bytes.Cut(head[:n], []byte("\n"))
	return line
}

func cannotStart(path string, err error) error {
	status := StatusCannotRun
	if errors.Is(err, fs.ErrNotExist) {
		status = StatusNotFound
	}
	return &StartError{status, fmt.Sprintf("cannot run %q: %v", path, err)}
}

// launch calls try with the command. A text file with no #! line is given to
// sh, as a shell does.
func (c Command) launch(try func(path string, args []string) error) error {
	err := try(c.path, c.args)
	if errors.Is(err, syscall.ENOEXEC) && !bytes.Contains(firstLine(c.path), []byte{0}) {
		err = try("/bin/sh", append([]string{"sh", "--", c.path}, c.args[1:]...))
	}
	if err != nil {
		return cannotStart(c.path, err)
	}
	return nil
}

// Exec replaces this process with the command. It returns only a [*StartError].
func (c Command) Exec(env []string) error {
	return c.launch(func(path string, args []string) error { return syscall.Exec(path, args, env) })
}
