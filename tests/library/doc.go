// Package library tests the root package through its public API.
package library
