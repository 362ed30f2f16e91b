package jobs

// The journal is files that only grow. A job's lines all go in the folder of the day on
// which it was submitted, so a day can be deleted whole. Within it each running kernel
// appends to a file of its own, since appending is atomic on one machine and is not
// between the clients of an NFS server.
//
// Every append is one write that begins with a line break. So whatever a killed writer or
// a full disk leaves half written becomes a line of its own, which fails its checksum.

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"time"
)

// reserve is the room that is kept after a journal's end, so that jobs can record how they
// ended when the disk has filled meanwhile.
const reserve = 32 << 10

// dayOf names the folder of the jobs that are submitted at t.
func dayOf(t time.Time) string { return t.UTC().Format(time.DateOnly) }

// A journal names one file.
type journal struct{ day, boot string }

func ownJournal(day string) journal { return journal{day, here().Boot} }

func (s Store) journalPath(j journal) string { return s.path(journalFolder, j.day, j.boot) }

// days lists the journal's folders, oldest first.
func (s Store) days() ([]string, error) { return s.names(journalFolder) }

// names lists a folder of the store in order, without hidden entries. A missing one is empty.
func (s Store) names(folder ...string) ([]string, error) {
	entries, err := os.ReadDir(s.path(folder...))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil, nil
	}
	var names []string
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), ".") {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

// appendNew appends a submission, but only if the reserve is left whole. It returns an
// offset that is not past the new line.
func (s Store) appendNew(day string, line []byte, durable bool) (offset int64, err error) {
	file, err := createPrivate(s.journalPath(ownJournal(day)), os.O_WRONLY|os.O_APPEND)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	offset, err = file.Seek(0, io.SeekEnd)
	if err != nil {
		return 0, err
	}
	if err := setAside(file, offset, int64(len(line))+reserve); IsFull(err) {
		return 0, &fs.PathError{Op: "write", Path: file.Name(), Err: errors.Unwrap(err)}
	}
	if err := writeLines(file, line); err != nil || !durable {
		return offset, err
	}
	return offset, file.Sync()
}

// appendChanges appends revisions. It makes no folder, so a store that was deleted stays so.
func (s Store) appendChanges(day string, lines []byte) error {
	file, err := os.OpenFile(s.journalPath(ownJournal(day)), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	if end, err := file.Seek(0, io.SeekEnd); err == nil {
		_ = setAside(file, end, int64(len(lines))+reserve) // or else these lines use the reserve up
	}
	return errors.Join(writeLines(file, lines), file.Close())
}

// writeLines writes once. [os.File.Write] would go on after a short write, and another
// process's lines might lie between the parts.
func writeLines(file *os.File, lines []byte) error {
	data := append([]byte("\n"), lines...)
	n, err := syscall.Write(int(file.Fd()), data)
	if err == nil && n < len(data) {
		err = syscall.ENOSPC
	}
	if err != nil {
		return &fs.PathError{Op: "write", Path: file.Name(), Err: err}
	}
	return nil
}

// Sync makes what this machine has stored about a job outlast a power cut.
func (s Store) Sync(j *Job) error {
	file, err := os.OpenFile(s.journalPath(ownJournal(j.day)), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

// scan calls use with the fields of each whole line from offset on, and returns the offset
// from which to go on later. The fields are valid only during the call.
func (s Store) scan(j journal, offset int64, use func(fields []byte)) (next int64, err error) {
	file, err := os.Open(s.journalPath(j))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return offset, nil
	}
	if err != nil {
		return offset, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() || info.Size() <= offset {
		return offset, err
	}
	length := info.Size() - offset
	lines := bufio.NewScanner(io.NewSectionReader(file, offset, length))
	lines.Buffer(make([]byte, min(length+1, 256<<10)), int(length)+1)
	lines.Split(wholeLines)
	// Over NFS, what another machine is still writing can read as zeros. It is read again later.
	mayFillIn := j.boot != here().Boot && time.Since(info.ModTime()) < staleAfter
	hole := false
	for lines.Scan() {
		fields, ok := checked(lines.Bytes())
		if ok {
			use(fields)
		} else if mayFillIn && bytes.IndexByte(lines.Bytes(), 0) >= 0 {
			hole = true
		}
		if !hole {
			offset += int64(len(lines.Bytes()))
		}
	}
	return offset, lines.Err()
}

// wholeLines is a [bufio.SplitFunc] that keeps the line break, and leaves an unfinished line.
func wholeLines(data []byte, _ bool) (advance int, line []byte, err error) {
	end := bytes.IndexByte(data, '\n')
	if end < 0 {
		return 0, nil, nil
	}
	return end + 1, data[:end+1], nil
}
