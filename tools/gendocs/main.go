// Gendocs writes what follows from the command's help texts: the reference page, or the
// man pages and shell completions of a release.
//
//	go run ./tools/gendocs > docs/commands.md
//	go run ./tools/gendocs -package DIR
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/cli"
)

func main() {
	dir := flag.String("package", "", "write man pages and completions under this `folder`")
	flag.Parse()
	if *dir == "" {
		fmt.Print(reference())
	} else if err := writePackage(*dir); err != nil {
		log.Fatal(err)
	}
}

func reference() string {
	var b strings.Builder
	b.WriteString(`# Command reference

<!-- Written by "go run ./tools/gendocs" from the help texts. -->

Results go to standard output and messages to standard error. In JSON, what is unknown or
was not asked for is ` + "`null`" + `, and later releases may add fields. Unless a command says
otherwise, it exits with 1 on a failure and with 2 on a wrong command line. Colour needs a
terminal, and ` + "`NO_COLOR`" + ` turns it off.
`)
	describe(&b, cli.Tree())
	return b.String()
}

func describe(b *strings.Builder, cmd *cobra.Command) {
	fmt.Fprintf(b, "\n## %s\n\n```text\n", cmd.CommandPath())
	if cmd.Runnable() {
		fmt.Fprintf(b, "%s\n\n", cmd.UseLine())
	}
	fmt.Fprintln(b, cmp.Or(cmd.Long, cmd.Short+"."))
	if cmd.HasAvailableLocalFlags() {
		fmt.Fprintf(b, "\nFlags:\n%s", cmd.LocalFlags().FlagUsagesWrapped(100))
	}
	if cmd.Example != "" {
		fmt.Fprintf(b, "\nExamples:\n%s\n", cmd.Example)
	}
	b.WriteString("```\n")
	for _, sub := range subcommands(cmd) {
		describe(b, sub)
	}
}

// subcommands returns the commands below cmd that its help lists.
func subcommands(cmd *cobra.Command) []*cobra.Command {
	return slices.DeleteFunc(slices.Clone(cmd.Commands()), func(sub *cobra.Command) bool { return !sub.IsAvailableCommand() })
}

func writePackage(dir string) error {
	man := filepath.Join(dir, "man")
	completions := filepath.Join(dir, "completions")
	if err := errors.Join(os.MkdirAll(man, 0o755), os.MkdirAll(completions, 0o755)); err != nil {
		return err
	}
	root := cli.Tree()
	return errors.Join(
		writeManPages(man, root),
		root.GenBashCompletionFileV2(filepath.Join(completions, "berth.bash"), true),
		root.GenZshCompletionFile(filepath.Join(completions, "berth.zsh")),
		root.GenFishCompletionFile(filepath.Join(completions, "berth.fish"), true),
	)
}
