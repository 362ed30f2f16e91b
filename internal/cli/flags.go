package cli

import "github.com/berth/berth/internal/text/size"

// sizeValue is a flag that takes a size: cmd.Flags().Var((*sizeValue)(&n), ...).
type sizeValue int64

func (v *sizeValue) Type() string { return "SIZE" }

func (v *sizeValue) String() string {
	if *v == 0 {
		return ""
	}
	return size.Format(int64(*v))
}

func (v *sizeValue) Set(s string) error {
	n, err := size.Parse(s)
	*v = sizeValue(n)
	return err
}
