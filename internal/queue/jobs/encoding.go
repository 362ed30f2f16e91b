package jobs

// The stored format: a line is a checksum and fields, with a tab between them.
//
//	CRC  2  S  submission  count  job...  revision     jobs are accepted, all or none
//	CRC  2  R  id  number  author  revision            one job has changed
//	CRC  2  E  settings  count  variable...            an environment, in a file of its own
//	CRC  2  H  run                                     one attempt, in its command's history
//
// It is not JSON, because arguments and variables are any bytes and must come back exactly,
// and because a listing reads hundreds of thousands of lines. Later versions only add
// fields at the end of a line. A field that is missing reads as zero.

import (
	"fmt"
	"hash/crc32"
	"strconv"
	"strings"
	"time"
)

const version = 2

// The kinds of line.
const (
	submissionLine  = "S"
	revisionLine    = "R"
	environmentLine = "E"
	historyLine     = "H"
)

const checksumDigits = 8

var (
	escaper   = strings.NewReplacer(`\`, `\\`, "\t", `\t`, "\n", `\n`, "\x00", `\0`)
	unescaper = strings.NewReplacer(`\\`, `\`, `\t`, "\t", `\n`, "\n", `\0`, "\x00")
)

// A codec writes the fields of a line from variables, or reads them into variables. So one
// function gives the order of the fields for both.
type codec struct {
	writing bool
	written []byte
	rest    string // not yet read
	escaped bool   // some field of the line needs unescaping
}

func newWriter(kind string) *codec {
	return &codec{writing: true, written: fmt.Appendf(nil, "%d\t%s", version, kind)}
}

// appendLine appends the finished line to buffer.
func (c *codec) appendLine(buffer []byte) []byte {
	return fmt.Appendf(buffer, "%08x\t%s\n", crc32.ChecksumIEEE(c.written), c.written)
}

// checked returns what follows the checksum of a line, unless the line is damaged.
func checked(line []byte) (fields []byte, ok bool) {
	if len(line) < checksumDigits+2 || line[len(line)-1] != '\n' {
		return nil, false
	}
	fields = line[checksumDigits+1 : len(line)-1]
	sum, err := strconv.ParseUint(string(line[:checksumDigits]), 16, 32)
	return fields, err == nil && uint32(sum) == crc32.ChecksumIEEE(fields)
}

// newReader starts on the fields that [checked] returned.
func newReader(fields string) (c codec, kind string) {
	c = codec{rest: fields, escaped: strings.Contains(fields, `\`)}
	c.next() // the version
	kind = c.next()
	return c, kind
}

func (c *codec) next() string {
	end := 0
	for end < len(c.rest) && c.rest[end] != '\t' { // most fields are too short for IndexByte to pay
		end++
	}
	field := c.rest[:end]
	c.rest = c.rest[min(end+1, len(c.rest)):]
	return field
}

func text[T ~string](c *codec, value *T) {
	if c.writing {
		c.written = append(append(c.written, '\t'), escaper.Replace(string(*value))...)
		return
	}
	field := c.next()
	if c.escaped && strings.Contains(field, `\`) {
		field = unescaper.Replace(field)
	}
	*value = T(field)
}

func number[T ~int | ~int64 | ~uint64](c *codec, value *T) {
	if c.writing {
		c.written = strconv.AppendInt(append(c.written, '\t'), int64(*value), 10)
		return
	}
	digits, negative := strings.CutPrefix(c.next(), "-")
	var n int64
	for _, digit := range []byte(digits) { // the checksum vouches for them
		n = 10*n + int64(digit-'0')
	}
	if negative {
		n = -n
	}
	*value = T(n)
}

func flag(c *codec, value *bool) {
	n := 0
	if *value {
		n = 1
	}
	number(c, &n)
	*value = n != 0
}

func instant(c *codec, value *time.Time) {
	var nanoseconds int64
	if !value.IsZero() {
		nanoseconds = value.UnixNano()
	}
	number(c, &nanoseconds)
	if c.writing {
		return
	}
	*value = time.Time{}
	if nanoseconds != 0 {
		*value = time.Unix(0, nanoseconds).UTC()
	}
}

// count passes the length of a list, which cannot exceed what is left of the line.
func count(c *codec, n int) int {
	number(c, &n)
	if c.writing {
		return n
	}
	return max(0, min(n, len(c.rest)+1))
}

func list(c *codec, values *[]string) {
	n := count(c, len(*values))
	if !c.writing {
		*values = nil
		if n > 0 {
			*values = make([]string, n)
		}
	}
	for i := range *values {
		text(c, &(*values)[i])
	}
}

func (s *Submission) fields(c *codec) {
	instant(c, &s.Submitted)
	text(c, &s.Dir)
	text(c, &s.Group)
	text(c, &s.Sweep)
	number(c, &s.MaxRunning)
	list(c, &s.After)
	list(c, &s.AfterAny)
	text(c, &s.firstRequest)
}

func (j *Job) commandFields(c *codec) {
	text(c, &j.ID)
	text(c, &j.Name)
	text(c, &j.Script)
	list(c, &j.Args)
}

// fields passes all of a revision but its number.
func (r *Revision) fields(c *codec, s *Submission) {
	instant(c, &r.At)
	text(c, &r.State)
	number(c, &r.Status)
	text(c, &r.Cause)

	text(c, &r.Site.Host)
	text(c, &r.Site.Machine)
	text(c, &r.Site.Boot)
	text(c, &r.Site.Scope)
	text(c, &r.Site.Ledger)
	request := r.Request
	if request == s.firstRequest {
		request = ""
	}
	text(c, &request)
	r.Request = request
	if request == "" {
		r.Request = s.firstRequest
	}
	text(c, &r.Environment)
	flag(c, &r.Attached)
	number(c, &r.Wrapper.PID)
	number(c, &r.Wrapper.Start)
	number(c, &r.Wrapper.NS)
	flag(c, &r.Cancelling)

	number(c, &r.Arrived)
	number(c, &r.Claim)
	flag(c, &r.Raised)
	number(c, &r.Retried)

	number(c, &r.Attempts)
	r.Last.fields(c)
}

func (a *Attempt) fields(c *codec) {
	text(c, &a.Host)
	list(c, &a.Devices)
	instant(c, &a.Started)
	instant(c, &a.Ended)
	number(c, &a.Claim)
	flag(c, &a.Whole)
	number(c, &a.Peak)
	number(c, &a.Need)
	number(c, &a.Status)
	text(c, &a.Cause)
}

// appendSubmission appends the line of jobs that share their submission and first revision.
func appendSubmission(buffer []byte, jobs []*Job) []byte {
	c := newWriter(submissionLine)
	jobs[0].Submission.fields(c)
	count(c, len(jobs))
	for _, j := range jobs {
		j.commandFields(c)
	}
	jobs[0].Revision.fields(c, jobs[0].Submission)
	return c.appendLine(buffer)
}

// readSubmission reads the rest of a submission's line.
func readSubmission(c *codec, day string) []*Job {
	submission := &Submission{day: day}
	submission.fields(c)
	var jobs []*Job
	for n := count(c, 0); n > 0 && c.rest != ""; n-- {
		j := &Job{Submission: submission}
		j.commandFields(c)
		jobs = append(jobs, j)
	}
	var first Revision
	first.fields(c, submission)
	for i, j := range jobs {
		j.Revision = first
		j.Arrived += int64(i) // so that they keep their order
		j.stored = first.State
	}
	return jobs
}

// A heading is the start of a revision's line, which is enough to tell whether it counts.
type heading struct {
	id     string
	number int
	author string // the view that wrote it
}

func (h *heading) fields(c *codec) {
	text(c, &h.id)
	number(c, &h.number)
	text(c, &h.author)
}

func appendRevision(buffer []byte, j *Job, r Revision, author string) []byte {
	c := newWriter(revisionLine)
	h := heading{j.ID, r.Number, author}
	h.fields(c)
	r.fields(c, j.Submission)
	return c.appendLine(buffer)
}

// readRevision reads the fields of a revision's line, from their start.
func readRevision(fields string, s *Submission) Revision {
	c, _ := newReader(fields)
	var h heading
	h.fields(&c)
	r := Revision{Number: h.number}
	r.fields(&c, s)
	return r
}

func (r *Run) fields(c *codec) {
	text(c, &r.ID)
	number(c, &r.Attempt)
	list(c, &r.Args)
	text(c, &r.Group)
	text(c, &r.Sweep)
	flag(c, &r.Running)
	number(c, &r.Took)
	number(c, &r.Claim)
	flag(c, &r.Whole)
	flag(c, &r.Host)
	number(c, &r.Peak)
	number(c, &r.PeakAt)
	number(c, &r.Need)
	text(c, &r.Cause)
}

func appendRun(buffer []byte, run Run) []byte {
	c := newWriter(historyLine)
	run.fields(c)
	return c.appendLine(buffer)
}

// readRun reads a line of a history, unless it is damaged.
func readRun(line []byte) (run Run, whole bool) {
	fields, whole := checked(line)
	c, kind := newReader(string(fields))
	run.fields(&c)
	return run, whole && kind == historyLine
}
