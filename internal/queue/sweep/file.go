package sweep

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode"

	"github.com/berth/berth/internal/text/textfile"
)

var lineBreaks = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// Read returns the commands of a file that has one line of sh for each. It skips blank lines
// and comments, and joins a line that ends in a backslash to the next.
func Read(file io.Reader) (commands [][]string, err error) {
	data, err := io.ReadAll(io.LimitReader(textfile.NewReader(file), maxBytes+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxBytes {
		return nil, fmt.Errorf("it is larger than %d MiB, which is the limit; split it", maxBytes>>20)
	}
	const endOfFile = "\x1a" // as DOS marks it
	number := 0
	command := ""
	for line := range strings.Lines(lineBreaks.Replace(strings.TrimSuffix(string(data), endOfFile))) {
		number++
		line = strings.TrimRightFunc(line, isBlank)
		if command == "" {
			line = strings.TrimLeftFunc(line, isBlank)
		}
		switch {
		case strings.Contains(line, "\x00"):
			return nil, fmt.Errorf("line %d is not text; save the file as UTF-8", number)
		case len(command)+len(line) > maxArgument:
			return nil, fmt.Errorf("line %d is longer than %d KiB, which is the limit; put it in a script", number, maxArgument>>10)
		case command == "" && (line == "" || line[0] == '#'):
		case isContinued(line):
			command += line[:len(line)-1]
		case len(commands) == MaxJobs:
			return nil, fmt.Errorf("it has more than %d commands, which is the limit; split it", MaxJobs)
		default:
			commands = append(commands, []string{"sh", "-c", command + line})
			command = ""
		}
	}
	switch {
	case command != "":
		return nil, fmt.Errorf("line %d ends in a backslash, but no line follows", number)
	case commands == nil:
		return nil, errors.New("it holds no command")
	}
	return commands, nil
}

// isBlank includes the byte-order marks that joining two files leaves, and spaces without width.
func isBlank(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' || r == '\u200b' }

func isContinued(line string) bool {
	backslashes := len(line) - len(strings.TrimRight(line, `\`))
	return backslashes%2 == 1
}
