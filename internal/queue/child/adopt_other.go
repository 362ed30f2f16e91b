//go:build !linux

package child

func adoptOrphans() {}
