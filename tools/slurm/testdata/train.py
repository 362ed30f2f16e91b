"""Stands in for the training script of docs/clusters.md, and logs what happens to it.

It logs every signal. USR2, which the test sends once it has seen USR1 logged,
ends the run: the first with a checkpoint and a request to requeue, the second
with success.
"""

import argparse
import os
import pickle
import signal
import sys
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path)
parser.add_argument("--resume")
args = parser.parse_args()
rank = os.environ["RANK"]


def log(line: str) -> None:
    with open(f"rank{rank}.log", "a") as f:
        f.write(line + "\n")


wanted = {signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
wrapped = os.environ["SLURM_TASK_PID"] != str(os.getpid())
log(f"resume {args.resume}, cuda:{os.environ['LOCAL_RANK']}, wrapped {wrapped}")
while signal.sigwait(wanted) == signal.SIGUSR1:
    log("USR1")
if args.resume == "none":
    if rank == "0":
        args.out.mkdir(parents=True)
        (args.out / "step=10.ckpt").write_bytes(pickle.dumps({"global_step": 10}))
    sys.exit(99)
