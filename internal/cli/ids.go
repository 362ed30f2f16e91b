package cli

import (
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/run"
	"github.com/berth/berth/internal/text"
)

// takeIDs makes cmd require jobs' ids, and offer those of known when they are
// missing or the shell completes them.
func takeIDs(cmd *cobra.Command, known func() []run.Known) {
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(run.IDs(args)) == 0 {
			return errors.New("give a job's id" + run.Offer(known(), ""))
		}
		return nil
	}
	cmd.ValidArgsFunction = func(_ *cobra.Command, args []string, typed string) (ids []cobra.Completion, _ cobra.ShellCompDirective) {
		for _, j := range known() {
			if strings.HasPrefix(j.ID, typed) && !slices.Contains(args, j.ID) {
				ids = append(ids, cobra.CompletionWithDesc(text.Safe(j.ID), text.Safe(j.Name)))
			}
		}
		return ids, cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveKeepOrder
	}
}
