"""Share a machine's GPUs from Python: claim memory, submit jobs, find checkpoints.

    import berth

    with berth.claim("20GiB") as c:
        model.to(c.device)

Each function runs the `berth` command and decides nothing itself. The package imports
no torch and starts no thread. To keep its import quick, each function imports what it needs.
"""

from ._claim import Claim, claim, claims
from ._command import CheckpointError, Error, Timeout
from ._jobs import Job, jobs, submit
from ._machine import cores, devices, last_checkpoint, select_device, task, workers
from ._table import Record, Table

__all__ = [
    "CheckpointError",
    "Claim",
    "Error",
    "Job",
    "Record",
    "Table",
    "Timeout",
    "claim",
    "claims",
    "cores",
    "devices",
    "jobs",
    "last_checkpoint",
    "select_device",
    "submit",
    "task",
    "workers",
]
