// Package python tests the wheel and the Python package as a user meets them: installed
// into a fresh environment, without root and without Go. The scenarios are in testdata.
package python
