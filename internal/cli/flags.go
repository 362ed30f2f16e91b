package cli

// The values of flags. Each kind has one type, so that all flags of a kind take the same forms:
// cmd.Flags().Var((*sizeValue)(&n), ...).

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/berth/berth/internal/queue/run"
	"github.com/berth/berth/internal/text/duration"
	"github.com/berth/berth/internal/text/size"
)

// sizeValue is a flag that takes a size.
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

// claimValue is the flag --mem, which takes a size or "auto".
type claimValue struct {
	sizeValue
	auto bool
}

func (v *claimValue) Set(s string) error {
	*v = claimValue{auto: strings.EqualFold(strings.TrimSpace(s), "auto")}
	if v.auto {
		return nil
	}
	return v.sizeValue.Set(s)
}

// enforceValue is the flag --enforce.
type enforceValue string

func (v *enforceValue) Type() string   { return "MODE" }
func (v *enforceValue) String() string { return string(*v) }

func (v *enforceValue) Set(s string) error {
	mode := strings.ToLower(strings.TrimSpace(s))
	if mode != run.EnforceWatch && mode != run.EnforceDriver && mode != run.EnforceOff {
		return errors.New("want watch, driver or off")
	}
	*v = enforceValue(mode)
	return nil
}

// durationValue is a flag that takes a length of time.
type durationValue time.Duration

func (v *durationValue) Type() string { return "DURATION" }

func (v *durationValue) String() string {
	if *v == 0 {
		return ""
	}
	return time.Duration(*v).String()
}

func (v *durationValue) Set(s string) error {
	d, err := duration.Parse(s)
	*v = durationValue(d)
	return err
}

// gpuCount is the flag --gpus, which Docker's users take for a list.
type gpuCount int

func (v *gpuCount) Type() string   { return "N" }
func (v *gpuCount) String() string { return strconv.Itoa(int(*v)) }

func (v *gpuCount) Set(s string) error {
	n, err := strconv.Atoi(strings.TrimSpace(s))
	if err != nil {
		return errors.New("want a number of GPUs, such as 2; to say which, write --devices 0,1")
	}
	*v = gpuCount(n)
	return nil
}

// fractionValue is a flag that takes 0.1 or 10%.
type fractionValue float64

func (v *fractionValue) Type() string   { return "FRACTION" }
func (v *fractionValue) String() string { return strconv.FormatFloat(float64(*v), 'g', -1, 64) }

func (v *fractionValue) Set(s string) error {
	number, percent := strings.CutSuffix(strings.TrimSpace(s), "%")
	f, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if err != nil {
		return errors.New("want a fraction of each device, such as 0.1 or 10%")
	}
	if percent {
		f /= 100
	}
	*v = fractionValue(f)
	return nil
}
