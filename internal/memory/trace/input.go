package trace

import (
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/berth/berth/internal/driver/host"
	"github.com/berth/berth/internal/text/size"
)

// What a file may cost grows with the part of it that has been read, so a small
// file that multiplies is refused early, and a pipe needs no length. Each rate is
// above that of real files: snapshots pack about 15 to 40 times, and their most
// wasteful part, a list of shared frames, takes 12 bytes of memory for each of its own.
const (
	allowance = 64 * size.MiB // of content and of memory, for any file

	maxContent     = 4 * size.GiB
	contentPerGzip = 200

	maxDecoded     = 4 * size.GiB
	decodedPerByte = 16
	decodedPerGzip = 1000
)

// An input is the content of a file, unpacked if need be and within the limits.
type input struct {
	*bufio.Reader
	file    *bufio.Reader
	source  counter // under file
	packed  bool
	content counter
	floor   int64        // the allowance, which tests lower
	room    func() int64 // the most memory that any snapshot may take
}

func newInput(r io.Reader) (*input, error) {
	in := &input{source: counter{r: r}, floor: allowance, room: sync.OnceValue(memoryRoom)}
	in.file = bufio.NewReaderSize(&in.source, 64<<10)
	in.content = counter{r: in.file, check: in.check}
	if head, _ := in.file.Peek(2); string(head) == "\x1f\x8b" {
		z, err := gzip.NewReader(in.file)
		if err != nil {
			return nil, readError(err)
		}
		in.packed, in.content.r = true, z
	}
	in.Reader = bufio.NewReaderSize(&in.content, 64<<10)
	return in, nil
}

// memoryRoom leaves half of the free memory for the garbage that decoding makes.
func memoryRoom() int64 {
	if _, free, err := host.New().Memory(); err == nil {
		return min(max(free/2, allowance), maxDecoded)
	}
	return maxDecoded
}

// used returns how many bytes of the file have been taken in.
func (in *input) used() int64 { return in.source.n - int64(in.file.Buffered()) }

func (in *input) check() error {
	switch n := in.content.n; {
	case n > maxContent:
		return fmt.Errorf("the input is longer than %s; record a shorter run", size.Format(maxContent))
	case n > in.floor+contentPerGzip*in.used():
		return fmt.Errorf("the file unpacks to over %d times its size, far more than recordings do; "+
			"if you trust it, gunzip it first", contentPerGzip)
	}
	return nil
}

// memory returns how much the values decoded so far may take.
func (in *input) memory() int64 {
	rate := int64(decodedPerByte)
	if in.packed {
		rate = decodedPerGzip
	}
	return min(in.floor+rate*in.used(), in.room())
}

// tooLarge explains the refusal of a snapshot that passed a limit of the decoder.
func (in *input) tooLarge() error {
	const unlikely = "this pickle nests or multiplies far more than a PyTorch memory snapshot of its size does"
	switch {
	case in.memory() == in.room():
	case in.packed:
		return errors.New(unlikely + "; if you trust it, gunzip it first")
	default:
		return errors.New(unlikely)
	}
	return fmt.Errorf("the snapshot needs more than %s of memory to read (the limit is %s, or half of what is free); "+
		"record it with a smaller max_entries", size.Format(in.room()), size.Format(maxDecoded))
}

func readError(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("the file is cut short; copy or record it again")
	}
	return err
}

// A counter counts what is read through it, and stops when check, if any, fails.
type counter struct {
	r     io.Reader
	n     int64
	check func() error
}

func (c *counter) Read(p []byte) (int, error) {
	n, err := c.r.Read(p)
	c.n += int64(n)
	if c.check != nil {
		if err := c.check(); err != nil {
			return 0, err
		}
	}
	return n, err
}
