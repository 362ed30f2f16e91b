package childenv

import "github.com/berth/berth/internal/system/allotment"

// OwnGPUs returns the GPUs from which a task may choose count of them. The tasks on a node deal
// the GPUs out by local rank, since NCCL refuses two ranks on one GPU. With too few to go round
// they share evenly, and a task that was bound to its GPUs keeps them.
func OwnGPUs[GPU any](t allotment.Task, gpus []GPU, count int) []GPU {
	hands := min(t.LocalWorldSize, len(gpus)/count)
	if hands <= 1 {
		return gpus
	}
	var own []GPU
	for i := t.LocalRank % hands; i < len(gpus); i += hands {
		own = append(own, gpus[i])
	}
	return own
}
