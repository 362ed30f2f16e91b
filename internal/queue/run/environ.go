package run

import (
	"slices"
	"strings"

	"github.com/berth/berth/internal/queue/torchenv"
)

// with returns env with each NAME=value in place of any earlier value.
func with(env []string, assignments ...string) []string {
	for _, a := range assignments {
		prefix := a[:strings.IndexByte(a, '=')+1]
		env = append(slices.DeleteFunc(env, func(old string) bool { return strings.HasPrefix(old, prefix) }), a)
	}
	return env
}

// allocator returns the assignment that carries the options for PyTorch, if any.
// One fraction serves all of a job's GPUs, so it is taken of the largest, whose
// size is total.
func (r *runner) allocator(total int64) []string {
	s := torchenv.Settings{Expandable: r.Expandable}
	if r.Cap && total > 0 {
		s.Claim, s.Total = r.claim.bytes, total
	}
	name, value := s.Assignment(r.allotted.Env.Lookup)
	if name == "" {
		return nil
	}
	return []string{name + "=" + value}
}
