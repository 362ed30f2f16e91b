// Package drivers tests the built command on the machines that people have: desktops,
// containers, broken drivers and MIG, as cudasim plays them, and NVIDIA's real library.
package drivers
