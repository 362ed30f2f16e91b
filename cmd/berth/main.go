// Berth finds devices, loads models onto them, and queues jobs that share them.
// Run "berth help" for its subcommands.
package main

import (
	"os"

	"github.com/berth/berth/internal/cli"
	"github.com/berth/berth/internal/driver/platform"
)

func main() {
	platform.UseProbe()
	os.Exit(cli.Main(os.Args[1:]))
}
