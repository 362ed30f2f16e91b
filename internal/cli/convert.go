package cli

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/format"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

func newConvert(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "convert IN OUT",
		Short: "Write the tensors of a file as .safetensors, .npz or .npy",
		Long: `Write the tensors and NumPy arrays of IN, which may be anything that 'berth inspect'
reads, in the format that OUT's extension names. They are streamed, so IN may be larger
than memory, and checksums in IN are checked on the way. OUT appears whole or not at
all, and is no more readable than IN.

NumPy has no bfloat16, float8 or float4, so in .npz and .npy they are widened exactly
to float32.`,
		Example: `  berth convert last.ckpt model.safetensors --key state_dict --dtype bfloat16
  berth convert step-200 model.safetensors --key model
  berth convert model.safetensors embedding.npy --key embed.weight`,
		Args: cobra.ExactArgs(2),
	}
	var c format.Conversion
	var o format.Options
	cmd.Flags().StringVar(&c.Key, "key", "", "keep only the tensors under `PREFIX`, and strip it from their names")
	addDTypeFlags(cmd, &o)
	cmd.Flags().BoolVarP(&c.Replace, "force", "f", false, "replace OUT if it exists")
	cmd.Flags().BoolVar(&c.SkipUnsupported, "skip-unsupported", false,
		"leave out what cannot be represented, such as sparse tensors")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		keepHeapTight()
		f, err := format.OpenWith(args[0], o)
		if err != nil {
			return err
		}
		defer func() { _ = f.Close() }() // only read
		done, err := f.Convert(cmd.Context(), args[1], c)
		_, isUnsupported := errors.AsType[format.UnsupportedError](err)
		switch {
		case errors.Is(err, fs.ErrExist):
			return fmt.Errorf("%s already exists; add --force to replace it", args[1])
		case isUnsupported:
			return fmt.Errorf("%w; choose a --key without it, or add --skip-unsupported", err)
		case err != nil:
			return withOverflowRemedy(err)
		}
		return a.reportConversion(args[1], done, *asJSON)
	}
	return cmd
}

func (a *app) reportConversion(path string, done format.Converted, asJSON bool) error {
	leftAlone := []typedName{}
	for _, t := range done.LeftAlone {
		leftAlone = append(leftAlone, typedName{t.Name, t.TypeName()})
	}
	a.noteUnsupported("left out", done.Skipped)
	a.noteLeftAlone(leftAlone)
	if done.Widened > 0 {
		a.notef("widened %s exactly, since NumPy lacks the type", text.Count(done.Widened, "tensor"))
	}
	if done.Quantized > 0 {
		a.notef("wrote %s as raw blocks of uint8, since berth does not dequantise", text.Count(done.Quantized, "quantised tensor"))
	}
	if asJSON {
		return a.printJSON(map[string]any{
			"path": path, "format": done.Format, "tensors": done.Tensors, "bytes": done.Bytes,
			"widened": done.Widened, "quantized": done.Quantized,
			"skipped": unsupportedToJSON(done.Skipped), "left_alone": leftAlone,
		})
	}
	return a.printf("wrote %s, %s, to %s\n", text.Count(done.Tensors, "tensor"), size.Format(done.Bytes), text.Safe(path))
}
