package tensorfile

import (
	"cmp"
	"slices"
	"strings"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/system/diskfile"
)

// Reading is planned by the file and not by the tensor. A window is a stretch of one
// file that a single read can fetch, and starts at an offset that suits direct I/O. It
// holds a part of a large tensor or many small ones, wherever they start. A tensor that
// does not lie in the file as it will in memory is a job of its own.

const (
	// maxGap is the most that a window reads between two tensors rather than end there.
	maxGap = 64 << 10

	// Neighbouring jobs fill neighbouring memory, and two goroutines that fault in
	// one huge page both clear it. So each takes a run of jobs of up to this size.
	longestRun = 32 << 20
)

// A segment is the part of a target that lies in one window.
type segment struct {
	*target
	stored.Extent
}

func (s segment) file() *diskfile.File { return s.Record.File.(*diskfile.File) }

// start returns the segment's offset in its file.
func (s segment) start() int64 { return s.Record.Offset + s.Offset }

// A job is a window, or else one whole target.
type job struct {
	segments []segment // in order, and none overlaps another
	from, to int64     // in their file

	whole *target
}

func (j *job) size() int64 {
	if j.whole != nil {
		return j.whole.src.Bytes()
	}
	return j.to - j.from
}

// planRuns returns the jobs that fill targets, in runs for one goroutine each.
func (l *loader) planRuns(targets []*target, windowSize int64) ([][]job, error) {
	var jobs []job
	segments := make([]segment, 0, len(targets))
	for _, t := range targets {
		extents, err := t.src.Source().Extents()
		if err != nil {
			return nil, l.file.Blame(t.src, err)
		}
		if extents == nil {
			jobs = append(jobs, job{whole: t})
		}
		for _, e := range extents {
			segments = append(segments, segment{t, e})
		}
	}
	slices.SortFunc(segments, func(a, b segment) int {
		return cmp.Or(strings.Compare(a.file().Name(), b.file().Name()), cmp.Compare(a.start(), b.start()))
	})
	windows := packWindows(segments, windowSize)
	// Take a run's worth of each file in turn, since shards may lie on different disks or servers.
	slices.SortStableFunc(windows, func(a, b job) int { return cmp.Compare(a.from/longestRun, b.from/longestRun) })
	return splitRuns(append(jobs, windows...)), nil
}

// packWindows cuts and groups segments, which are in the order of their files, into
// windows of at most size bytes. It cuts between elements only.
func packWindows(segments []segment, size int64) []job {
	var windows []job
	var total int64
	for _, s := range segments {
		total += s.Size
	}
	parts := make([]segment, 0, len(segments)+int(2*total/size)) // of all the windows, one after another
	for _, rest := range segments {
		element := rest.src.Source().DType.Size()
		for rest.Size > 0 {
			if len(windows) == 0 || !windows[len(windows)-1].hasRoomFor(rest, element, size) {
				windows = append(windows, job{from: rest.start() / diskfile.Alignment * diskfile.Alignment})
			}
			w := &windows[len(windows)-1]
			part := rest
			part.Size = min(rest.Size, (w.from+size-rest.start())/element*element)
			parts = append(parts, part)
			w.segments = parts[len(parts)-len(w.segments)-1:]
			w.to = part.start() + part.Size
			rest.Offset += part.Size
			rest.At += part.Size
			rest.Size -= part.Size
		}
	}
	return windows
}

// hasRoomFor reports whether a window of a size can go on with the first element of s.
func (j *job) hasRoomFor(s segment, element, size int64) bool {
	gap := s.start() - j.to
	return s.file() == j.segments[0].file() && gap >= 0 && gap <= maxGap && s.start()+element <= j.from+size
}

// splitRuns cuts jobs into runs, which shorten towards the end so that the goroutines
// finish together.
func splitRuns(jobs []job) [][]job {
	var left int64
	for i := range jobs {
		left += jobs[i].size()
	}
	var runs [][]job
	var start int
	var length int64
	for i := range jobs {
		length += jobs[i].size()
		left -= jobs[i].size()
		if length >= min(longestRun, left/32) {
			runs = append(runs, jobs[start:i+1])
			start, length = i+1, 0
		}
	}
	return runs
}
