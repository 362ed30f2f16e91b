"""cudasim's guesses.

A difference is no failure: it says where the simulator should change. The simulator's
answers are taken when the kit is packed.
"""

import json
import os
import subprocess
import sys

from kit import HERE, Kit, Packer

SECONDS = 35


def pack(p: Packer) -> None:
    folder = subprocess.check_output([p.root / "tools" / "cudasim" / "build"], text=True).strip()
    env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA")}
    env.update(LD_LIBRARY_PATH=folder, CUDASIM_REPORT=os.devnull)
    with open(p.folder / "data" / "guesses.json", "w") as out:
        subprocess.run([sys.executable, "-B", HERE / "scripts" / "guesses.py"], env=env, stdout=out, check=True)


def check(k: Kit) -> None:
    k.gpu()
    simulated = json.loads((k.data / "guesses.json").read_text())
    found = k.json(*k.script("guesses.py"))
    rows = [[guess, want, found[guess], "" if found[guess] == want else "differs"] for guess, want in simulated.items()]
    k.table("Each in a process of its own", ["Guess", "Simulated", "This driver", ""], rows)
