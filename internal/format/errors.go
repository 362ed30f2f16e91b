package format

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/system/diskfile"
	"github.com/berth/berth/internal/text/errtext"
)

// Blame adds the names of a tensor and its file to an error.
func (f *File) Blame(t *stored.Tensor, err error) error {
	return fmt.Errorf("%s: tensor %q: %w", f.pathOf(t.Record()), t.Name, withRemedy(err))
}

// BlameRecord is Blame for the first tensor that is read from r, or else for r itself.
func (f *File) BlameRecord(r *stored.Record, err error) error {
	if i := slices.IndexFunc(f.Tensors, func(t *stored.Tensor) bool { return t.Record() == r }); i >= 0 {
		return f.Blame(f.Tensors[i], err)
	}
	return fmt.Errorf("%s: the record at byte %d: %w", f.pathOf(r), r.Offset, withRemedy(err))
}

func withRemedy(err error) error {
	const reopen = "; open it again once it is written"
	switch {
	case errors.Is(err, stored.ErrChecksum):
		return fmt.Errorf("%w; download or copy it again", err)
	case errors.Is(err, diskfile.ErrShrunk):
		return errtext.Newf(ErrTruncated, "%w"+reopen, err)
	case errors.Is(err, diskfile.ErrChanged):
		return fmt.Errorf("%w"+reopen, err)
	}
	return err
}

// Refuse returns an error that names values which cannot be represented, and
// matches errors.ErrUnsupported. It returns nil if there are none.
func (f *File) Refuse(values []stored.Unsupported, remedy string) error {
	if len(values) == 0 {
		return nil
	}
	text := fmt.Sprintf("%s: %q is %s and cannot be represented", f.Path, values[0].Name, values[0].What)
	if len(values) > 1 {
		text += fmt.Sprintf(" (nor can %d more)", len(values)-1)
	}
	if remedy != "" {
		text += "; " + remedy
	}
	return errtext.Newf(errors.ErrUnsupported, "%s", text)
}

// Some quotes the first few of a list of names.
func Some(names []string) string { return quoteNames(names, 4) }

func quoteNames(names []string, most int) string {
	var quoted []string
	for _, name := range names[:min(most, len(names))] {
		quoted = append(quoted, fmt.Sprintf("%.100q", name))
	}
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(quoted, ", "), len(names)-most)
	}
	return strings.Join(quoted, ", ")
}
