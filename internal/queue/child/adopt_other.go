//go:build !linux

package child

func adoptOrphans() {}

func isChildless() bool { return false }
