package jobs

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"strconv"
)

// LogPath returns the file that holds a detached job's output, which may not exist yet.
// All of a job's attempts append to it.
func (s Store) LogPath(j *Job) string {
	if j.IsVersion1() {
		return s.path(version1Folder, j.ID, "log")
	}
	return s.dir + "/" + logFolder + "/" + j.ID + ".log"
}

// OpenLog opens a job's log for appending.
func (s Store) OpenLog(j *Job) (*os.File, error) {
	return createPrivate(s.LogPath(j), os.O_WRONLY|os.O_APPEND)
}

// LockAttempt makes sure that no other process runs the job's present attempt, and returns
// [fs.ErrExist] if one does. The journal settles that among the processes of one machine.
// Two machines write different files, and making a file is what NFS lets only one of them do.
func (s Store) LockAttempt(j *Job) error {
	file, err := createPrivate(s.attemptPath(j.ID, j.Attempts), os.O_WRONLY|os.O_EXCL)
	if err != nil {
		return err
	}
	return file.Close()
}

func (s Store) attemptPath(id string, attempt int) string {
	return s.path(logFolder, id+"."+strconv.Itoa(attempt))
}

// CopyLog writes a job's output from offset on to w, and returns the offset of its end.
func (s Store) CopyLog(w io.Writer, j *Job, offset int64) (end int64, err error) {
	err = s.withLog(j, func(log *os.File, size int64) error {
		if size < offset { // someone has emptied it
			offset = 0
		}
		n, err := io.Copy(w, io.NewSectionReader(log, offset, size-offset))
		offset += n
		return err
	})
	return offset, err
}

// LogEnd returns up to the last n bytes of a job's output, and the size of all of it.
func (s Store) LogEnd(j *Job, n int64) (end []byte, size int64, err error) {
	err = s.withLog(j, func(log *os.File, length int64) (err error) {
		size = length
		n = min(n, size)
		end, err = io.ReadAll(io.NewSectionReader(log, size-n, n))
		return err
	})
	return end, size, err
}

// TailOffset returns where the last n lines of a job's output begin.
func (s Store) TailOffset(j *Job, n int) (offset int64, err error) {
	err = s.withLog(j, func(log *os.File, size int64) error {
		offset = size
		if n == 0 {
			return nil
		}
		block := make([]byte, 64<<10)
		// The last byte ends the last line, whether or not it is a line break.
		for end := size - 1; end > 0; end -= int64(len(block)) {
			start := max(0, end-int64(len(block)))
			part := block[:end-start]
			if _, err := log.ReadAt(part, start); err != nil {
				return err
			}
			for i := bytes.LastIndexByte(part, '\n'); i >= 0; i = bytes.LastIndexByte(part[:i], '\n') {
				n--
				if n == 0 {
					offset = start + int64(i) + 1
					return nil
				}
			}
		}
		offset = 0
		return nil
	})
	return offset, err
}

// withLog calls use with a job's log and its size. A job that has not started may have none.
func (s Store) withLog(j *Job, use func(log *os.File, size int64) error) error {
	log, err := os.Open(s.LogPath(j))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer log.Close()
	info, err := log.Stat()
	if err != nil {
		return err
	}
	return use(log, info.Size())
}
