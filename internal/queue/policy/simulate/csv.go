package simulate

// Workloads and schedules as CSV.

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/berth/berth/internal/text/textfile"
)

// MaxJobs is the most that a workload may have.
const MaxJobs = 1_000_000

// maxNumber bounds every figure in a workload. In seconds it is over 30 years.
const maxNumber = 1e9

// columns are those of a workload, which may have them in any order. The last is optional.
var columns = []string{"id", "submit_s", "user", "command", "gpus", "mem_mib", "run_s", "time_s"}

// ReadWorkload reads jobs from CSV with a header.
func ReadWorkload(r io.Reader) ([]Job, error) {
	rows := csv.NewReader(textfile.NewReader(r))
	rows.FieldsPerRecord = -1
	header, err := rows.Read()
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	for i, name := range header {
		header[i] = strings.ToLower(strings.TrimSpace(name))
	}
	for _, name := range columns[:len(columns)-1] {
		if !slices.Contains(header, name) {
			return nil, fmt.Errorf("the first line has no column %q; want %s", name, strings.Join(columns, ","))
		}
	}
	var jobs []Job
	for {
		cells, err := rows.Read()
		if errors.Is(err, io.EOF) {
			return jobs, nil
		}
		if err != nil {
			return nil, err
		}
		if strings.TrimSpace(strings.Join(cells, "")) == "" {
			continue
		}
		if len(jobs) == MaxJobs {
			return nil, fmt.Errorf("there are more than %d jobs; split the workload", MaxJobs)
		}
		row := row{header: header, cells: cells}
		jobs = append(jobs, row.job())
		if row.err != nil {
			line, _ := rows.FieldPos(0)
			return nil, fmt.Errorf("line %d: %w", line, row.err)
		}
	}
}

// A row is one line of a workload. It keeps the first error in reading it.
type row struct {
	header, cells []string
	err           error
}

func (r *row) job() Job {
	j := Job{
		ID: r.text("id"), User: r.text("user"), Command: r.text("command"),
		Submit: r.seconds("submit_s"), Run: r.seconds("run_s"),
		GPUs: int(r.number("gpus")), Bytes: int64(r.number("mem_mib") * (1 << 20)),
	}
	if r.text("time_s") != "" {
		j.Limit = r.seconds("time_s")
	}
	switch {
	case r.err != nil:
	case float64(j.GPUs) != r.number("gpus"):
		r.err = fmt.Errorf("gpus is %q; want a whole number, with mem_mib for a part of one", r.text("gpus"))
	case j.Limit > 0 && j.Run > j.Limit:
		r.err = errors.New("run_s is longer than time_s, at which berth would end the job; shorten it, or leave time_s empty")
	}
	return j
}

func (r *row) text(column string) string {
	if i := slices.Index(r.header, column); i >= 0 && i < len(r.cells) {
		return strings.TrimSpace(r.cells[i])
	}
	return ""
}

func (r *row) number(column string) float64 {
	n, err := strconv.ParseFloat(r.text(column), 64)
	if err == nil && n >= 0 && n <= maxNumber {
		return n
	}
	if r.err == nil {
		r.err = fmt.Errorf("%s is %q; want a number from 0 to %.0f", column, r.text(column), maxNumber)
	}
	return 0
}

func (r *row) seconds(column string) time.Duration {
	return time.Duration(r.number(column)*1000+0.5) * time.Millisecond
}

// WriteSchedule writes each job's id, start in seconds, and GPUs as CSV.
func WriteSchedule(w io.Writer, jobs []Job, starts []Start) error {
	rows := [][]string{{"id", "start_s", "gpus"}}
	for i, s := range starts {
		gpus := make([]string, len(s.GPUs))
		for n, gpu := range s.GPUs {
			gpus[n] = strconv.Itoa(gpu)
		}
		rows = append(rows, []string{jobs[i].ID, strconv.FormatFloat(s.At.Seconds(), 'f', -1, 64), strings.Join(gpus, " ")})
	}
	return csv.NewWriter(w).WriteAll(rows)
}
