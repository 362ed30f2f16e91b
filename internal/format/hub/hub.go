// Package hub finds models in the Hugging Face cache. It never downloads.
//
// The cache has a folder models--ORG--NAME for each repository. In it, snapshots/COMMIT
// is the repository's files at a commit, as links, and refs/REVISION is a text file that
// holds the commit of a branch or tag.
package hub

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
	"github.com/berth/berth/internal/text/textfile"
)

const (
	folderPrefix    = "models--"
	defaultRevision = "main"
)

// A Repo is a model's folder in a cache, and the revision that is wanted.
type Repo struct {
	ID       string // such as "org/name"
	Revision string // "" if none was named
	Folder   string // it may not exist
}

var idPattern = text.Pattern(`^((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?:@(\w[\w./+-]{0,255}))?$`)

// ByID returns the repository that a name such as org/name or org/name@revision stands
// for, in the cache that huggingface_hub would use.
func ByID(name string) (Repo, bool) {
	match := idPattern().FindStringSubmatch(name)
	if match == nil || strings.Contains(name, "..") || strings.Contains(match[1], "--") {
		return Repo{}, false
	}
	folder := folderPrefix + strings.ReplaceAll(match[1], "/", "--")
	return Repo{ID: match[1], Revision: match[2], Folder: filepath.Join(cacheFolder(), folder)}, true
}

// ByFolder returns the repository whose folder is at path, if it is one.
func ByFolder(path string) (Repo, bool) {
	if !isFolder(path + "/snapshots") {
		return Repo{}, false
	}
	resolved, err := filepath.EvalSymlinks(path)
	if err != nil {
		return Repo{}, false
	}
	resolved, err = filepath.Abs(resolved)
	name, ok := strings.CutPrefix(filepath.Base(resolved), folderPrefix)
	return Repo{ID: strings.ReplaceAll(name, "--", "/"), Folder: strings.TrimSuffix(path, "/")}, ok && err == nil
}

// cacheFolder follows huggingface_hub's constants.py.
func cacheFolder() string {
	home := cmp.Or(os.Getenv("HF_HOME"), filepath.Join(cmp.Or(os.Getenv("XDG_CACHE_HOME"), "~/.cache"), "huggingface"))
	folder := cmp.Or(os.Getenv("HF_HUB_CACHE"), os.Getenv("HUGGINGFACE_HUB_CACHE"), filepath.Join(home, "hub"))
	if folder == "~" || strings.HasPrefix(folder, "~/") {
		folder = homeFolder() + folder[1:]
	}
	return os.Expand(folder, func(name string) string {
		if value, ok := os.LookupEnv(name); ok {
			return value
		}
		return "$" + name // as in Python
	})
}

func homeFolder() string {
	home, _ := os.UserHomeDir() // without one the cache is not found, and the error shows where it was sought
	return home
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// IsCached reports whether any of the repository has been downloaded.
func (r Repo) IsCached() bool { return isFolder(r.Folder) }

// DownloadCommand returns the command that fetches the repository.
func (r Repo) DownloadCommand() string {
	if r.Revision == "" {
		return "hf download " + r.ID
	}
	return "hf download " + r.ID + " --revision " + r.Revision
}

// Snapshot returns the folder with the files of the revision. If none was named that
// is main, or else the only one there is. If the cache lacks it, the error matches
// [fs.ErrNotExist].
func (r Repo) Snapshot() (string, error) {
	entries, err := os.ReadDir(r.Folder + "/snapshots")
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	commit, err := r.commitOf(cmp.Or(r.Revision, defaultRevision))
	if err != nil {
		return "", err
	}
	var all, matching []string
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		all = append(all, entry.Name())
		if entry.Name() == commit || isAbbreviation(commit, entry.Name()) {
			matching = append(matching, entry.Name())
		}
	}
	if r.Revision == "" && commit == defaultRevision { // there is no refs/main
		matching = all
	}
	if len(matching) == 1 {
		return r.Folder + "/snapshots/" + matching[0], nil
	}
	others := ""
	if len(all) > 0 {
		others = fmt.Sprintf(", or name one that it has, such as %s@%s", r.ID, all[0])
	}
	return "", errtext.Newf(fs.ErrNotExist, "%s has no revision %s; berth does not download, so run `%s`%s",
		r.Folder, cmp.Or(r.Revision, defaultRevision), r.DownloadCommand(), others)
}

func isAbbreviation(short, commit string) bool {
	const shortest = 7 // as git prints them
	return len(short) >= shortest && strings.HasPrefix(commit, short)
}

// commitOf returns the commit of a branch or tag, or else the revision as it is.
func (r Repo) commitOf(revision string) (string, error) {
	path := r.Folder + "/refs/" + revision
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return revision, nil
	}
	if err != nil {
		return "", err
	}
	defer file.Close()
	if isFolder(path) {
		return revision, nil
	}
	const longest = 256
	commit, err := io.ReadAll(io.LimitReader(textfile.NewReader(file), longest))
	return strings.TrimSpace(string(commit)), err
}
