// Package release checks the promises made to users of the last release against that release
// itself, which tools/released builds from the clone's history.
package release
