package run

import (
	"fmt"
	"strings"

	"github.com/berth/berth/internal/text"
)

// ShellWord returns word as it must be typed to a shell, and as is safe to print.
func ShellWord(word string) string {
	if word != "" && !strings.ContainsFunc(word, needsQuotes) {
		return word
	}
	if text.Safe(word) == word {
		return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	quoted := []byte("$'")
	for _, b := range []byte(word) {
		switch {
		case b == '\n':
			quoted = append(quoted, `\n`...)
		case b < ' ' || b > '~' || b == '\'' || b == '\\':
			quoted = fmt.Appendf(quoted, `\%03o`, b)
		default:
			quoted = append(quoted, b)
		}
	}
	return string(quoted) + "'"
}

func needsQuotes(r rune) bool {
	isLetter := ('a' <= r && r <= 'z') || ('A' <= r && r <= 'Z')
	isDigit := '0' <= r && r <= '9'
	return !isLetter && !isDigit && !strings.ContainsRune("_-+=.,/:@%", r)
}

// ShellLine returns a command as it would be typed.
func ShellLine(args []string) string {
	words := make([]string, len(args))
	for i, arg := range args {
		words[i] = ShellWord(arg)
	}
	return strings.Join(words, " ")
}
