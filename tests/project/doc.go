// Package project has no code. Its tests hold the repository to its own rules: the order
// of imports, the recorded API, and documents whose links and programs work.
package project
