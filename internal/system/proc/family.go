package proc

import (
	"maps"
	"slices"

	"golang.org/x/sys/unix"
)

// A Family follows a process that the caller did not start, and its descendants.
//
// The kernel gives a process a new parent when its own ends, so the family is what
// the looks so far have seen. A child that is born and orphaned between two looks is
// known by its process group, which it keeps, and by a parent from outside that group.
type Family struct {
	exclude  func(Info) bool
	members  map[int]member
	lastLook uint64 // a value of Now
}

type member struct {
	id    ID
	group int
}

// NewFamily returns the family of root. A descendant that exclude accepts is no member,
// nor is anything below it.
func NewFamily(root Info, exclude func(Info) bool) *Family {
	f := &Family{exclude: exclude, members: map[int]member{}}
	f.add(root)
	f.Look()
	return f
}

func (f *Family) add(p Info) {
	group, _ := unix.Getpgid(p.PID) // it has ended, as the next look will find
	f.members[p.PID] = member{p.ID(), group}
}

// Look brings the members up to date.
func (f *Family) Look() {
	now := Now()
	for pid, m := range maps.Clone(f.members) {
		if _, alive := Find(m.id); !alive {
			delete(f.members, pid)
			f.addOrphans(m.group)
		}
	}
	for _, top := range f.Tops() {
		isExcluded := func(pid int) bool {
			p, ok := Stat(pid)
			return pid != top && (!ok || p.Zombie || f.exclude(p))
		}
		for _, pid := range Tree(top, isExcluded) {
			if p, ok := Stat(pid); ok {
				f.add(p)
			}
		}
	}
	// A child that was seen between its fork and its exec may have become one to exclude.
	maps.DeleteFunc(f.members, func(pid int, _ member) bool {
		p, ok := Stat(pid)
		return ok && f.exclude(p)
	})
	f.lastLook = now
}

// addOrphans adds what a member of the given process group left since the last look.
func (f *Family) addOrphans(group int) {
	for _, pid := range all() {
		if own, err := unix.Getpgid(pid); err != nil || own != group || pid == group {
			continue
		}
		p, ok := Stat(pid)
		if !ok || p.Zombie || p.Start < f.lastLook || f.exclude(p) {
			continue
		}
		if parents, err := unix.Getpgid(p.Parent); p.Parent == 1 || (err == nil && parents != group) {
			f.add(p)
		}
	}
}

// Shrunk reports whether a member has ended since the last look. It costs less than one.
func (f *Family) Shrunk() bool {
	for _, m := range f.members {
		if _, alive := Find(m.id); !alive {
			return true
		}
	}
	return false
}

// Tops returns, in order, the members whose parent is no member. There is none once all have ended.
func (f *Family) Tops() []int {
	var tops []int
	for pid := range f.members {
		p, _ := Stat(pid)
		if _, hasParent := f.members[p.Parent]; !hasParent {
			tops = append(tops, pid)
		}
	}
	slices.Sort(tops)
	return tops
}
