package cli

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/format"
	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

func newConvert(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "convert IN OUT",
		Short: "Write the tensors of a file as .safetensors, .npz or .npy",
		Long: `Write the tensors of IN, which may be anything that 'berth inspect' reads, in the
format that OUT's extension names. They are streamed, so IN may be larger than
memory, and OUT appears whole or not at all. Checksums in IN are checked on the way.

NumPy has no bfloat16 or float8, so in .npz and .npy they are widened exactly to float32.`,
		Example: `  berth convert last.ckpt model.safetensors --key state_dict --dtype bfloat16
  berth convert models/llama llama.npz
  berth convert model.safetensors embedding.npy --key embed.weight`,
		Args: cobra.ExactArgs(2),
	}
	var c format.Conversion
	cmd.Flags().StringVar(&c.Key, "key", "", "keep only the tensors under `PREFIX`, and strip it from their names")
	cmd.Flags().Var((*floatTypeValue)(&c.DType), "dtype", "convert floating tensors to this type, such as float16 or bfloat16")
	cmd.Flags().BoolVarP(&c.Replace, "force", "f", false, "replace OUT if it exists")
	cmd.Flags().BoolVar(&c.SkipUnsupported, "skip-unsupported", false, "leave out what cannot be represented, such as sparse tensors")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		keepHeapTight()
		f, err := format.Open(args[0])
		if err != nil {
			return err
		}
		defer func() { _ = f.Close() }() // only read
		done, err := f.Convert(cmd.Context(), args[1], c)
		switch {
		case errors.Is(err, fs.ErrExist):
			return fmt.Errorf("%s already exists; add --force to replace it", args[1])
		case err != nil && len(done.Skipped) > 0 && !c.SkipUnsupported:
			return fmt.Errorf("%w; choose a --key without it, or add --skip-unsupported", err)
		case err != nil:
			return err
		}
		a.noteUnsupported("left out", done.Skipped)
		if done.Widened > 0 {
			a.notef("widened %s exactly, since NumPy lacks the type", text.Count(done.Widened, "tensor"))
		}
		if *asJSON {
			return a.printJSON(map[string]any{
				"path": args[1], "format": done.Format, "tensors": done.Tensors, "bytes": done.Bytes,
				"widened": done.Widened, "skipped": unsupportedToJSON(done.Skipped),
			})
		}
		return a.printf("wrote %s, %s, to %s\n", text.Count(done.Tensors, "tensor"), size.Format(done.Bytes), text.Safe(args[1]))
	}
	return cmd
}

// floatTypeValue is a flag that takes a floating dtype.
type floatTypeValue dtype.DType

func (v *floatTypeValue) Type() string { return "TYPE" }

func (v *floatTypeValue) String() string {
	if *v == 0 {
		return ""
	}
	return dtype.DType(*v).String()
}

func (v *floatTypeValue) Set(s string) error {
	d, err := dtype.Parse(s)
	if err == nil && !d.IsFloat() {
		err = fmt.Errorf("%v is not a floating type; choose one such as float32, float16 or bfloat16", d)
	}
	*v = floatTypeValue(d)
	return err
}
