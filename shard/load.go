package shard

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/berth/berth"
	"github.com/berth/berth/tensorfile"
)

// Load reads each tensor that the plan names onto its device, and no other. The devices are
// filled side by side. Tied tensors share their memory if they share a device. The caller frees
// the tensors, or hands them to a scope with [berth.Scope.Track]. If Load fails, or ctx ends, it
// frees what it allocated.
func Load(ctx context.Context, m *berth.Manager, f *tensorfile.File, plan Map) (map[string]*berth.Tensor, error) {
	names := slices.Sorted(maps.Keys(plan))
	if len(names) == 0 {
		return map[string]*berth.Tensor{}, nil // File.Load would take that for all
	}
	handles := make(router, len(plan))
	for _, name := range names {
		h, err := m.Handle(plan[name])
		if err != nil {
			return nil, fmt.Errorf("%w (for tensor %q)", err, name)
		}
		handles[name] = h
	}
	return f.Load(ctx, handles, names...)
}

// A router is an allocator that [tensorfile.File.Load] asks for each tensor's device.
type router map[string]*berth.Handle

func (r router) HandleFor(name string) *berth.Handle { return r[name] }

func (router) Empty(berth.DType, ...int) (*berth.Tensor, error) { return nil, errors.ErrUnsupported }
