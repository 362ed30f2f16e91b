package run

import (
	"fmt"
	"strings"

	"github.com/berth/berth/internal/text"
)

// ShellWord returns word as it must be typed to a shell, and as is safe to print.
func ShellWord(word string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%"
	if word != "" && strings.Trim(word, plain) == "" {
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

// ShellLine returns a command as it would be typed.
func ShellLine(args []string) string {
	words := make([]string, len(args))
	for i, arg := range args {
		words[i] = ShellWord(arg)
	}
	return strings.Join(words, " ")
}
