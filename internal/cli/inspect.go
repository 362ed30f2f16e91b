package cli

import (
	"bufio"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"maps"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/format"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

func newInspect(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "inspect FILE",
		Short: "Show the tensors in a file without loading them",
		Long: `Show the tensors in a .safetensors, .npy, .npz or PyTorch file. FILE may also be the
index or the folder of a sharded model. Its content decides the format, nothing in
it is executed, and only its headers are read unless --sha256 or --verify is given.

The summary has a row for each top-level key. Tied tensors count once in its totals.`,
		Example: `  berth inspect last.ckpt
  berth inspect models/llama --all
  berth inspect weights.pt --verify --sha256 --json`,
		Args: cobra.ExactArgs(1),
	}
	all := cmd.Flags().BoolP("all", "a", false, "list every tensor instead of the top-level keys")
	digests := cmd.Flags().Bool("sha256", false, "list every tensor with the digest of its elements, in C order and little-endian")
	verify := cmd.Flags().Bool("verify", false, "check the checksums that the file has")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		keepHeapTight()
		f, err := format.Open(args[0])
		if err != nil {
			return err
		}
		defer func() { _ = f.Close() }() // only read
		in := inspection{File: f}
		if *verify {
			n, err := f.Verify(cmd.Context())
			if err != nil {
				return err
			}
			if in.verified = &n; n == 0 {
				a.notef("%s has no checksums, so only its headers and length were checked", f.Path)
			}
		}
		if *digests {
			if in.digests, err = f.Digests(cmd.Context()); err != nil {
				return err
			}
		}
		defer a.noteUnsupported("cannot represent", f.Unsupported)
		if *asJSON {
			return in.printJSON(a)
		}
		return in.print(a, *all || *digests)
	}
	return cmd
}

// keepHeapTight is for a command whose heap is little but a file's list of
// tensors, which the collector would otherwise let double.
func keepHeapTight() { debug.SetGCPercent(25) }

// noteUnsupported names the first few values that are not tensors.
func (a *app) noteUnsupported(verb string, values []stored.Unsupported) {
	const few = 10
	for _, u := range values[:min(few, len(values))] {
		a.notef("%s %q: it is %s", verb, u.Name, u.What)
	}
	if len(values) > few {
		a.notef("%s %d more; 'berth inspect --json' lists them", verb, len(values)-few)
	}
}

type inspection struct {
	*format.File
	digests  [][sha256.Size]byte // nil unless asked for
	verified *int
}

type unsupportedJSON struct {
	Name string `json:"name"`
	What string `json:"what"`
}

func unsupportedToJSON(values []stored.Unsupported) []unsupportedJSON {
	out := make([]unsupportedJSON, len(values))
	for i, u := range values {
		out[i] = unsupportedJSON(u)
	}
	return out
}

func (in inspection) digest(i int) string {
	if in.digests == nil {
		return ""
	}
	return hex.EncodeToString(in.digests[i][:])
}

// printJSON writes a line for each tensor, and never holds the whole text.
func (in inspection) printJSON(a *app) error {
	type tensorJSON struct {
		Name   string  `json:"name"`
		DType  string  `json:"dtype"`
		Shape  []int   `json:"shape"`
		Bytes  int64   `json:"bytes"`
		SHA256 *string `json:"sha256"`
		TiedTo *string `json:"tied_to"`
	}
	w := bufio.NewWriter(a.out) // keeps its first error for Flush
	put := func(before string, v any) {
		b, _ := json.Marshal(v) // strings and integers always encode
		_, _ = w.WriteString(before)
		_, _ = w.Write(text.SafeJSON(b))
	}
	put("{\n  \"format\": ", in.Format)
	_, _ = w.WriteString(",\n  \"tensors\": [")
	separator := "\n    "
	for i, t := range in.Tensors {
		row := tensorJSON{Name: t.Name, DType: t.DType.String(), Shape: t.Shape, Bytes: t.Bytes(), SHA256: nullIfZero(in.digest(i))}
		if first := in.Ties[t]; first != nil {
			row.TiedTo = &first.Name
		}
		put(separator, row)
		separator = ",\n    "
	}
	total := in.Total()
	put("\n  ],\n  \"unsupported\": ", unsupportedToJSON(in.Unsupported))
	put(",\n  \"parameters\": ", total.Elements)
	put(",\n  \"bytes\": ", total.Bytes)
	put(",\n  \"metadata\": ", in.Metadata)
	put(",\n  \"checksums_verified\": ", in.verified)
	_, _ = w.WriteString("\n}\n")
	return w.Flush()
}

func (in inspection) print(a *app, all bool) error {
	total := in.Total()
	headline := []string{in.Format, text.Count(total.Tensors, "tensor"), grouped(total.Elements) + " parameters", size.Format(total.Bytes)}
	if total.Elements == 1 {
		headline[2] = "1 parameter"
	}
	if len(in.Ties) > 0 {
		headline[1] += " (" + strconv.Itoa(len(in.Ties)) + " tied)"
	}
	if in.verified != nil && *in.verified > 0 {
		headline = append(headline, text.Count(*in.verified, "checksum")+" verified")
	}
	if err := a.printf("%s: %s\n", text.Safe(in.Path), strings.Join(headline, ", ")); err != nil {
		return err
	}
	const few = 10
	keys := slices.Sorted(maps.Keys(in.Metadata))
	for _, key := range keys[:min(few, len(keys))] {
		if err := a.printf("  %s\n", text.Truncate(text.Safe(key+": "+in.Metadata[key]), 100)); err != nil {
			return err
		}
	}
	if len(keys) > few {
		a.notef("the metadata has %d more keys; --json shows them", len(keys)-few)
	}
	switch {
	case len(in.Tensors) == 0:
		return nil
	case all:
		return a.printTable(in.tensorTable())
	}
	return a.printTable(in.summaryTable())
}

func (in inspection) summaryTable() text.Table {
	table := text.Table{Header: []string{"KEY", "TENSORS", "PARAMETERS", "SIZE", "DTYPE", "SHAPE"}, Right: []int{1, 2, 3}}
	for _, g := range in.Groups() {
		var types []string
		for _, d := range g.DTypes {
			types = append(types, d.String())
		}
		shape := "-"
		if g.Tensors == 1 {
			shape = text.Shape(g.Shape)
		}
		table.Add(cmp.Or(g.Key, `""`), strconv.Itoa(g.Tensors), grouped(g.Elements), size.Format(g.Bytes), strings.Join(types, ", "), shape)
	}
	return table
}

func (in inspection) tensorTable() text.Table {
	table := text.Table{Header: []string{"NAME", "DTYPE", "SHAPE", "SIZE"}, Right: []int{3}}
	if in.digests != nil {
		table.Header = append(table.Header, "SHA256")
	}
	if len(in.Ties) > 0 {
		table.Header = append(table.Header, "TIED TO")
	}
	for i, t := range in.Tensors {
		row := []string{cmp.Or(t.Name, `""`), t.DType.String(), text.Shape(t.Shape), size.Format(t.Bytes())}
		if in.digests != nil {
			row = append(row, in.digest(i))
		}
		if first := in.Ties[t]; first != nil {
			row = append(row, first.Name)
		}
		table.Add(row...)
	}
	return table
}

// grouped writes a count as 1,234,567.
func grouped(n int64) string {
	s := strconv.FormatInt(n, 10)
	for i := len(s) - 3; i > 0; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}
