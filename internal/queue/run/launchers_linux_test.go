package run

import (
	"testing"

	"github.com/berth/berth/internal/testenv"
)

func TestUnderMPIExec(t *testing.T) {
	t.Parallel()
	mpiexec := testenv.MPIExec(t)
	m := newMachine(t, "24GiB,24GiB,24GiB")
	m.sh(`%s -n 3 sh -c 'echo $(berth job | grep -E "launcher|rank|device")' | sort`, mpiexec).prints(
		"launcher mpich rank 0 of 3 local rank 0 of 3 device cuda:0 (nccl)\n" +
			"launcher mpich rank 1 of 3 local rank 1 of 3 device cuda:1 (nccl)\n" +
			"launcher mpich rank 2 of 3 local rank 2 of 3 device cuda:2 (nccl)")
	m.sh(`%s -n 3 berth run --mem 1GiB -- sh -c 'echo $PMI_RANK on $CUDA_VISIBLE_DEVICES' | sort`, mpiexec).prints(
		"0 on 0\n1 on 1\n2 on 2")
}
