package cli

import (
	"errors"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

func newMetrics(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "metrics",
		Short: "Print or serve the figures of berth top for Prometheus",
		Long: `Print the figures of berth top in Prometheus's text format, or serve them at /metrics.
The page names users and jobs and has no password, so --listen with only a port serves
this machine alone. With --json it prints what berth top --json does.`,
		Example: `  berth metrics
  berth metrics --listen 9400
  berth metrics --listen 0.0.0.0:9400`,
		Args: cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	headroom := headroomFlag(cmd)
	listen := cmd.Flags().String("listen", "", "serve on this `ADDRESS`: PORT for loopback, or HOST:PORT")
	cmd.RunE = func(*cobra.Command, []string) error {
		if *asJSON && cmd.Flags().Changed("listen") {
			return usageError(cmd, errors.New("--listen serves Prometheus's format only; leave out --json"))
		}
		m, err := a.newMonitor(cmd, *headroom, false)
		if err != nil {
			return err
		}
		s, err := m.Snapshot()
		if err != nil {
			return err
		}
		if *asJSON {
			return a.printJSON(s)
		}
		if !cmd.Flags().Changed("listen") {
			return a.printf("%s", s.Metrics())
		}
		ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		return m.Serve(ctx, *listen, func(url string) { a.notef("serving %s", url) })
	}
	return cmd
}
