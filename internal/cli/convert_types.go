package cli

// The flags of inspect, convert and load that say which types a file's tensors are read as.

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/format"
	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/text"
)

func addStoredDTypeFlag(cmd *cobra.Command, o *format.Options) {
	cmd.Flags().Var((*storedTypeValue)(&o.StoredDType), "stored-dtype",
		"the type of NumPy arrays that were saved without one, as JAX saves bfloat16")
}

func addDTypeFlags(cmd *cobra.Command, o *format.Options) {
	cmd.Flags().Var((*floatTypeValue)(&o.DType), "dtype", "convert floating tensors to this type, such as float16 or bfloat16")
	cmd.Flags().Var((*overflowValue)(&o.Overflow), "overflow",
		"for a value too large for --dtype: refuse, saturate (the largest value) or allow (infinity or NaN)")
	addStoredDTypeFlag(cmd, o)
}

// withOverflowRemedy adds the ways out to an error about values too large for --dtype.
func withOverflowRemedy(err error) error {
	if errors.Is(err, dtype.ErrOverflow) {
		return fmt.Errorf("%w; choose a wider --dtype, or add --overflow=saturate or --overflow=allow", err)
	}
	return err
}

// A typedName is a tensor that --dtype left alone.
type typedName struct {
	Name  string `json:"name"`
	DType string `json:"dtype"`
}

// noteLeftAlone names the first few tensors that --dtype did not change.
func (a *app) noteLeftAlone(tensors []typedName) {
	if len(tensors) == 0 {
		return
	}
	const few = 10
	var list []string
	for _, t := range tensors[:min(few, len(tensors))] {
		list = append(list, fmt.Sprintf("%.100q (%s)", t.Name, t.DType))
	}
	if len(tensors) > few {
		list = append(list, fmt.Sprintf("and %d more that --json lists", len(tensors)-few))
	}
	a.notef("--dtype changes floats only, and left alone %s: %s", text.Count(len(tensors), "tensor"), strings.Join(list, ", "))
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

// storedTypeValue is a flag that takes a dtype which NumPy saves without its name.
type storedTypeValue dtype.DType

func (v *storedTypeValue) Type() string   { return "TYPE" }
func (v *storedTypeValue) String() string { return (*floatTypeValue)(v).String() }

func (v *storedTypeValue) Set(s string) error {
	d, err := dtype.Parse(s)
	if err == nil && !format.IsSavedUntyped(d) {
		err = fmt.Errorf("NumPy does not save %v without its type; name bfloat16 or one of the float8 types", d)
	}
	*v = storedTypeValue(d)
	return err
}

// overflowValue is the flag --overflow.
type overflowValue dtype.Overflow

var overflowNames = []string{dtype.Refuse: "refuse", dtype.Saturate: "saturate", dtype.Allow: "allow"}

func (v *overflowValue) Type() string   { return "HOW" }
func (v *overflowValue) String() string { return overflowNames[*v] }

func (v *overflowValue) Set(s string) error {
	i := slices.Index(overflowNames, strings.ToLower(strings.TrimSpace(s)))
	if i < 0 {
		return errors.New("want refuse, saturate or allow")
	}
	*v = overflowValue(i)
	return nil
}
