package allotment

import (
	"fmt"
	"strings"
	"testing"
	"testing/fstest"
)

// onHostB returns the Job on the host b.lab, given variables separated by semicolons.
func onHostB(env, file string) *Job {
	s := node(strings.Split(env, ";")...)
	s.Hostname = "B.lab"
	s.Files = fstest.MapFS{"spool/hosts": {Data: []byte(file)}}
	return Read(s)
}

func TestOtherSchedulers(t *testing.T) {
	const pbs, sge, lsf = "PBS_JOBID=1.head;PBS_NODEFILE=/spool/hosts;", "JOB_ID=1;", "LSB_JOBID=1;"
	for _, c := range []struct{ name, env, file, want, warns string }{
		{"one core of PBS", pbs + "NCPUS=1", "b\n", "1 pbs 1", ""},
		{"a chunk of PBS", pbs + "NCPUS=8", "b.lab\n", "8 pbs 8", ""},
		{"MPI processes of one thread", pbs + "NCPUS=1", "a\nb\nb\nb\n", "3 pbs 3", ""},
		{"Torque, on its second host", pbs + "PBS_NUM_PPN=1;PBS_NP=3", "a\nb\r\nb", "2 pbs 2", ""},
		{"Torque, in a container", "PBS_JOBID=1;PBS_NODEFILE=/gone;PBS_NUM_PPN=4;PBS_NP=8", "", "4 pbs 4", ""},
		{"Torque's total alone", "PBS_JOBID=1;PBS_NP=8;PBS_NUM_NODES=4", "", "2 pbs 2", ""},
		{"a host by another name", pbs, "x-ib\nx-ib\ny-ib\n", "2 pbs 2", ""},
		{"SLURM in the clothes of PBS", pbs + "SLURM_CPUS_ON_NODE=4", "b\n", "4 slurm 4", ""},
		{"one slot", sge + "NSLOTS=1;NHOSTS=1", "", "1 gridengine 1", ""},
		{"slots in two queues", sge + "NSLOTS=9;NHOSTS=2;PE_HOSTFILE=/spool/hosts", "a 4 q@a UNDEFINED\nb 2 q@b <NULL>\nb 3 r@b <NULL>\n", "5 gridengine 5", ""},
		{"slots and no file", sge + "NSLOTS=8;NHOSTS=2", "", "4 gridengine 4", ""},
		{"one slot of LSF", lsf + "LSB_DJOB_NUMPROC=1", "", "1 lsf 1", ""},
		{"LSF on two hosts", lsf + "LSB_DJOB_NUMPROC=6;LSB_MCPU_HOSTS=a 4 b 2 ", "", "2 lsf 2", ""},
		{"an older LSF", lsf + "LSB_HOSTS=a b b b", "", "3 lsf 3", ""},
		{"ranks divide the slots", lsf + "LSB_MCPU_HOSTS=b 8;PMI_RANK=0;PMI_SIZE=4;MPI_LOCALRANKID=0;MPI_LOCALNRANKS=4", "", "2 lsf 2", ""},

		{"names that anyone may use", "NCPUS=2;NSLOTS=2", "", "96 machine 1", ""},
		{"a bad count", "PBS_JOBID=1;NCPUS=lots", "", "96 machine 1", "NCPUS"},
		{"a bad list", lsf + "LSB_MCPU_HOSTS=b 4 a;LSB_DJOB_NUMPROC=2", "", "2 lsf 2", "LSB_MCPU_HOSTS"},
		{"a bad file", sge + "NSLOTS=2;PE_HOSTFILE=/spool/hosts", "b many\n", "2 gridengine 2", "PE_HOSTFILE"},
	} {
		j := onHostB(c.env, c.file)
		if got := fmt.Sprintf("%d %s %d", j.Cores(), j.CPUs.Least().From, j.Workers()); got != c.want {
			t.Errorf("%s: got %q; want %q", c.name, got, c.want)
		}
		checkWarning(t, c.name, j, c.warns)
	}
}

func FuzzSchedulers(f *testing.F) {
	f.Add("JOB_ID=1;NSLOTS=2;PE_HOSTFILE=/spool/hosts", "b 2 q\n")
	f.Add("LSB_JOBID=1;LSB_MCPU_HOSTS=b 2;RANK=1;BERTH_SET=job=2&RANK=1&RANK=0", "")
	f.Fuzz(func(t *testing.T, env, file string) {
		if cores := onHostB(env, file).Cores(); cores < 1 || cores > 96 {
			t.Errorf("%d cores", cores)
		}
	})
}
