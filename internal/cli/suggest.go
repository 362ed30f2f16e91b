package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os/exec"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/internal/text"
)

// suggestFlags adds to the error for an unknown flag those that start as it does,
// or as which it starts: --mem for --memory and -mem, --no-wait for --nowait. It also
// puts the error for a bad whole number in plain words.
func suggestFlags(cmd *cobra.Command, err error) error {
	if bad, ok := errors.AsType[*pflag.InvalidValueError](err); ok && bad.GetFlag().Value.Type() == "int" {
		return fmt.Errorf("--%s is %q; want a whole number", bad.GetFlag().Name, text.Truncate(bad.GetValue(), 40))
	}
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return err
	}
	bare := strings.NewReplacer("-", "", "_", "").Replace
	typed := bare(strings.ToLower(cmp.Or(unknown.GetSpecifiedShortnames(), unknown.GetSpecifiedName())))
	var like []string
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		if name := bare(f.Name); typed != "" && (strings.HasPrefix(name, typed) || strings.HasPrefix(typed, name)) {
			like = append(like, "--"+f.Name)
		}
	})
	return suggest(err, like)
}

// otherQueuesWords maps what people know from other queues to berth's commands.
var otherQueuesWords = map[string][]string{
	"status": {"ls", "top"},
	"queue":  {"ls", "top"},
	"ps":     {"ls", "top"},
	"submit": {"run --detach"},
	"add":    {"run --detach"},
	"sweep":  {"run --param"},
	"kill":   {"cancel"},
	"stop":   {"cancel"},
	"rm":     {"cancel"},
	"resume": {"release", "retry"},
}

// suggestCommands adds to the error for an unknown subcommand those that are spelt
// much like it.
func suggestCommands(cmd *cobra.Command, args []string, err error) error {
	// The word after the names that led to cmd was meant as one of its subcommands.
	depth := strings.Count(cmd.CommandPath(), " ")
	if !cmd.HasSubCommands() || depth >= len(args) || args[depth] == "" || args[depth][0] == '-' {
		return err
	}
	typed := args[depth]
	if meant, known := otherQueuesWords[typed]; known && depth == 0 {
		return suggest(err, meant)
	}
	var like []string
	for edits := 1; edits <= 2 && len(like) == 0; edits++ {
		cmd.SuggestionsMinimumDistance = edits
		like = cmd.SuggestionsFor(typed)
	}
	if _, missing := exec.LookPath(typed); missing == nil && depth == 0 && len(like) == 0 {
		like = []string{"run -- " + typed}
	}
	return suggest(err, like)
}

func suggest(err error, like []string) error {
	if len(like) == 0 {
		return err
	}
	return fmt.Errorf("%w; try %s", err, strings.Join(like, " or "))
}
