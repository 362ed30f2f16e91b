package jobs

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"
)

// An Environment is what a detached job inherits from the process that submitted it. It may
// hold secrets, so it has a file of its own, which goes when its jobs have succeeded.
type Environment struct {
	Settings  string // the umask, limits and the like, in a form that is the caller's
	Variables []string
}

func (e *Environment) fields(c *codec) {
	text(c, &e.Settings)
	list(c, &e.Variables)
}

const sharedSuffix = ".shared"

// IsShared reports whether an environment was stored for more than one job. Only a reader of
// the whole store can tell when the last of them has succeeded.
func IsShared(key string) bool { return strings.HasSuffix(key, sharedSuffix) }

// SaveEnvironment stores the environment of so many jobs, and returns its key for [Revision.Environment].
func (s Store) SaveEnvironment(e Environment, jobs int) (key string, err error) {
	key = strings.ToLower(rand.Text()[:12])
	if jobs > 1 {
		key += sharedSuffix
	}
	file, err := createPrivate(s.path(environmentFolder, key), os.O_WRONLY|os.O_EXCL)
	if err != nil {
		return "", err
	}
	c := newWriter(environmentLine)
	e.fields(c)
	_, err = file.Write(c.appendLine(nil))
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		s.DropEnvironment(key)
		return "", err
	}
	return key, nil
}

// Environment returns the environment with a key. The error matches [os.ErrNotExist] if none is kept.
func (s Store) Environment(key string) (Environment, error) {
	var e Environment
	if key == "" {
		return e, os.ErrNotExist
	}
	line, err := os.ReadFile(s.path(environmentFolder, key))
	if err != nil {
		return e, err
	}
	fields, ok := checked(line)
	if !ok {
		return e, fmt.Errorf("%s is damaged: %w", s.path(environmentFolder, key), os.ErrNotExist)
	}
	c, _ := newReader(string(fields))
	e.fields(&c)
	return e, nil
}

// DropEnvironment deletes an environment that no job keeps.
func (s Store) DropEnvironment(key string) {
	if key != "" {
		_ = os.Remove(s.path(environmentFolder, key)) // another process may have been first
	}
}

// DropUnusedEnvironments deletes the environments that have lost their last job. That is safe
// whatever else goes on, since a job is only ever given an environment that is new.
func (v *View) DropUnusedEnvironments() {
	if v.only != nil || len(v.unused) == 0 {
		return
	}
	present, _ := v.store.names(environmentFolder)
	unused := map[string]bool{}
	for _, key := range v.unused {
		unused[key] = v.users[key] == 0
	}
	for _, key := range present {
		if unused[key] {
			v.store.DropEnvironment(key)
		}
	}
	v.unused = nil
}
