package cli

import (
	"bufio"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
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
		Long: `Show the tensors in a .safetensors, .gguf, .npy, .npz or PyTorch file. FILE may also be
the index or the folder of a sharded model, a diffusers pipeline, a torch.distributed
checkpoint, or an id such as org/name@revision in the Hugging Face cache. Its content
decides the format, nothing in it is executed, and only its headers are read unless
--sha256 or --verify is given.

The summary has a row for each top-level key. Tied tensors count once in its totals.`,
		Example: `  berth inspect last.ckpt
  berth inspect org/model --all
  berth inspect weights.pt --verify --sha256 --json`,
		Args: cobra.ExactArgs(1),
	}
	var o format.Options
	all := cmd.Flags().BoolP("all", "a", false, "list every tensor instead of the top-level keys")
	digests := cmd.Flags().Bool("sha256", false, "list every tensor with the digest of its elements, in C order and little-endian")
	verify := cmd.Flags().Bool("verify", false, "check the checksums that the file has")
	addStoredDTypeFlag(cmd, &o)
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		keepHeapTight()
		f, err := format.OpenWith(args[0], o)
		if err != nil {
			return err
		}
		defer func() { _ = f.Close() }() // only read
		in := inspection{File: f, tensors: listing{tensors: f.Tensors}}
		if arrays, err := f.Arrays(); err != nil {
			a.notef("%v", err)
		} else {
			in.arrays.tensors = arrays.Tensors
		}
		if *verify {
			n, err := f.Verify(cmd.Context())
			if err != nil {
				return err
			}
			in.verified = &n
			if n == 0 {
				a.notef("%s has no checksums, so only its headers and length were checked", f.Path)
			}
		}
		if *digests {
			for _, l := range []*listing{&in.tensors, &in.arrays} {
				if l.digests, err = f.Digests(cmd.Context(), l.tensors); err != nil {
					return err
				}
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
	tensors, arrays listing
	verified        *int
}

type listing struct {
	tensors []*stored.Tensor
	digests [][sha256.Size]byte // nil unless asked for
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

func (l listing) digest(i int) string {
	if l.digests == nil {
		return ""
	}
	return hex.EncodeToString(l.digests[i][:])
}

type tensorJSON struct {
	Name   string  `json:"name"`
	DType  string  `json:"dtype"`
	Shape  []int   `json:"shape"`
	Bytes  int64   `json:"bytes"`
	SHA256 *string `json:"sha256"`
	TiedTo *string `json:"tied_to"`
}

// printJSON writes a line for each tensor, and never holds the whole text.
func (in inspection) printJSON(a *app) error {
	w := bufio.NewWriter(a.out) // keeps its first error for Flush
	put := func(before string, v any) {
		b, _ := json.Marshal(v) // strings and integers always encode
		_, _ = w.WriteString(before)
		_, _ = w.Write(text.SafeJSON(b))
	}
	putList := func(key string, l listing) {
		fmt.Fprintf(w, ",\n  %q: [", key)
		separator := "\n    "
		for i, t := range l.tensors {
			row := tensorJSON{Name: t.Name, DType: t.TypeName(), Shape: t.ValueShape(), Bytes: t.Bytes(), SHA256: nullIfZero(l.digest(i))}
			if first := in.Ties[t]; first != nil {
				row.TiedTo = &first.Name
			}
			put(separator, row)
			separator = ",\n    "
		}
		if len(l.tensors) > 0 {
			_, _ = w.WriteString("\n  ")
		}
		_, _ = w.WriteString("]")
	}
	total := in.Total()
	put("{\n  \"format\": ", in.Format)
	putList("tensors", in.tensors)
	putList("arrays", in.arrays)
	put(",\n  \"unsupported\": ", unsupportedToJSON(in.Unsupported))
	put(",\n  \"parameters\": ", total.Elements)
	put(",\n  \"bytes\": ", total.Bytes)
	put(",\n  \"metadata\": ", in.Metadata)
	put(",\n  \"checksums_verified\": ", in.verified)
	_, _ = w.WriteString("\n}\n")
	return w.Flush()
}

// fewRows is how many keys of metadata, or arrays, a summary shows.
const fewRows = 10

func (in inspection) print(a *app, all bool) error {
	err := a.printf("%s: %s\n", text.Safe(in.Path), in.headline())
	keys := slices.Sorted(maps.Keys(in.Metadata))
	if !all && len(keys) > fewRows {
		defer a.notef("the metadata has %d more keys; --all shows them", len(keys)-fewRows)
		keys = keys[:fewRows]
	}
	for _, key := range keys {
		const width = 100
		line := key + ": " + in.Metadata[key]
		err = cmp.Or(err, a.printf("  %s\n", text.Truncate(text.Safe(line[:min(len(line), 8*width)]), width)))
	}
	switch {
	case len(in.Tensors) == 0:
	case all:
		err = cmp.Or(err, a.printTable(in.table("NAME", in.tensors)))
	default:
		err = cmp.Or(err, a.printTable(in.summaryTable()))
	}
	arrays := in.arrays
	if len(arrays.tensors) == 0 {
		return err
	}
	if !all && len(arrays.tensors) > fewRows {
		defer a.notef("there are %d more NumPy arrays; --all shows them", len(arrays.tensors)-fewRows)
		arrays.tensors = arrays.tensors[:fewRows]
	}
	return cmp.Or(err, a.printf("\n"), a.printTable(in.table("NUMPY ARRAY", arrays)))
}

func (in inspection) headline() string {
	total := in.Total()
	tensors := text.Count(total.Tensors, "tensor")
	if len(in.Ties) > 0 {
		tensors += " (" + strconv.Itoa(len(in.Ties)) + " tied)"
	}
	parameters := grouped(total.Elements) + " parameters"
	if total.Elements == 1 {
		parameters = "1 parameter"
	}
	parts := []string{in.Format, tensors, parameters, size.Format(total.Bytes)}
	if len(in.arrays.tensors) > 0 {
		parts = append(parts, text.Count(len(in.arrays.tensors), "NumPy array"))
	}
	if in.verified != nil && *in.verified > 0 {
		parts = append(parts, text.Count(*in.verified, "checksum")+" verified")
	}
	return strings.Join(parts, ", ")
}

func (in inspection) summaryTable() text.Table {
	table := text.Table{Header: []string{"KEY", "TENSORS", "PARAMETERS", "SIZE", "DTYPE", "SHAPE"}, Right: []int{1, 2, 3}}
	for _, g := range in.Groups() {
		shape := "-"
		if g.Tensors == 1 {
			shape = text.Shape(g.Shape)
		}
		types := strings.Join(g.Types, ", ")
		table.Add(cmp.Or(g.Key, `""`), strconv.Itoa(g.Tensors), grouped(g.Elements), size.Format(g.Bytes), types, shape)
	}
	return table
}

// table has a row for each of a listing, and title over their names.
func (in inspection) table(title string, l listing) text.Table {
	table := text.Table{Header: []string{title, "DTYPE", "SHAPE", "SIZE"}, Right: []int{3}}
	if l.digests != nil {
		table.Header = append(table.Header, "SHA256")
	}
	if slices.ContainsFunc(l.tensors, func(t *stored.Tensor) bool { return in.Ties[t] != nil }) {
		table.Header = append(table.Header, "TIED TO")
	}
	for i, t := range l.tensors {
		row := []string{cmp.Or(t.Name, `""`), t.TypeName(), text.Shape(t.ValueShape()), size.Format(t.Bytes())}
		if l.digests != nil {
			row = append(row, l.digest(i))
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
