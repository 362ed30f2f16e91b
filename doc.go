// Package berth is the device and memory layer for tensors. It finds the CPU, CUDA
// and Metal devices that a process may use, puts tensors where they fit, and takes
// their memory back on time. It does no tensor math: it lends memory to what does.
//
// A [Manager] knows the devices and gives a [Handle] for each. A Handle makes a
// [Tensor] for the caller to free; a [Scope] makes tensors and frees them together.
// [Manager.NewScope] gives one in a single call, and [Handle.Reserve] one that has waited
// for its room.
//
// # Ownership
//
// A Tensor is one reference to a storage, and has one owner: the caller or one
// scope. A view is a further reference, with its parent's owner. The memory returns
// to the device's cache when the last reference and the last borrow are gone.
// Addresses and zero-copy slices exist only under a borrow: see [Tensor.Borrow] and
// [Access]. A tensor that is dropped without being freed is reclaimed after a
// garbage collection, and is logged and counted as a leak.
//
// # Words
//
// Live bytes are those of tensors. Reserved bytes are what a device's pool holds,
// live or cached. Bytes that [Handle.Reserve] has promised to a scope are set aside.
// Headroom is what placement leaves alone. A pinned tensor stays on
// its device; PyTorch's pinned memory is called page-locked here. A lease is between
// processes, a borrow within one.
//
// Sizes are in bytes. Everything is safe for concurrent use, but reads and writes of
// the same elements need ordering by the caller, as with a slice.
package berth
