"""What a check of the hardware kit is given. It needs only Python 3.8's standard library.

A check is one file in checks/, run in the order of the names. It has:

    a docstring       whose first line is its title in the report
    SECONDS           the time that is kept for it; those of all checks must fit in TIME_LIMIT
    pack(p: Packer)   optional; adds the programs and files that it needs, on a machine with Go
    check(k: Kit)     runs on the GPU machine, in a process and a scratch folder of its own

A check fails if it raises or if a part fails, and is skipped if it calls Kit.skip.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NoReturn

HERE = Path(__file__).resolve().parent
TIME_LIMIT = 450  # seconds for all checks, which leaves half a minute of the eight for the rest
MIB, GIB = 1 << 20, 1 << 30


def load_checks() -> dict[str, ModuleType]:
    """Return the checks by name, which is the file's without its number."""
    checks = {}
    for path in sorted((HERE / "checks").glob("*.py")):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        checks[path.stem.split("_", 1)[1]] = module
    return checks


class Packer:
    """Fills the kit's folder. Sources are relative to the top of the checkout."""

    def __init__(self, folder: Path) -> None:
        self.root = HERE.parent.parent
        self.folder = folder

    def program(self, package: str, name: str) -> None:
        """Build a Go program as bin/name, which is on a check's PATH."""
        self._go(["build"], package, name)

    def tests(self, package: str, name: str) -> None:
        """Build a Go package's tests as bin/name."""
        self._go(["test", "-c", "-vet=off"], package, name)

    def file(self, source: str, name: str) -> None:
        """Copy a file to data/name."""
        shutil.copy(self.root / source, self.folder / "data" / name)

    def _go(self, verb: list[str], package: str, name: str) -> None:
        out = self.folder / "bin" / name
        if not out.exists():  # several checks may ask for it
            command = ["go", *verb, "-ldflags=-s -w", "-o", str(out), package]
            subprocess.run(command, cwd=self.root, env={**os.environ, "CGO_ENABLED": "0"}, check=True)


class Skipped(Exception):
    """The check, or a part of it, cannot run on this machine."""


class Failed(Exception):
    """The check, or a part of it, found a fault."""


class Kit:
    """The machine as a check sees it, and the check's part of the report."""

    def __init__(self, machine: Mapping[str, Any], events: IO[str]) -> None:
        self.data = HERE / "data"
        self.gpus: list[dict[str, Any]] = machine["gpus"]  # as in berth devices --json
        self.simulated: bool = machine["simulated"]  # the driver is cudasim, which runs no kernels
        self.small: bool = machine["small"]  # sizes should be tiny, as in CI
        self._rehearse: bool = machine["rehearse"]
        self._events = events

    def send(self, **event: object) -> None:
        """Hand the runner a piece of the report at once, so that a timeout loses nothing."""
        print(json.dumps(event), file=self._events, flush=True)

    def table(self, title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Add figures to the report. Give the units in the header; None is unknown."""
        self.send(table={"title": title, "header": header, "rows": rows})

    def skip(self, reason: str) -> NoReturn:
        raise Skipped(reason)

    def require(self, ok: object, fault: str) -> None:
        if not ok:
            raise Failed(fault)

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Give a block its own line in the report. The check goes on whatever happens in it."""
        status, detail = "passed", ""
        try:
            yield
        except Skipped as e:
            status, detail = "skipped", str(e)
        except Exception as e:  # noqa: BLE001 (whatever it is, it goes in the report)
            status, detail = "failed", str(e) if isinstance(e, Failed) else repr(e)
        self.send(part={"name": name, "status": status, "detail": detail})

    def gpu(self, free: int = 0) -> dict[str, Any]:
        """Return the GPU with the most free memory, or skip if that is less than given."""
        if not self.gpus:
            self.skip("there is no GPU")
        best = max(self.gpus, key=lambda g: g["free_bytes"] or 0)
        if (best["free_bytes"] or 0) < free:
            self.skip(f"no GPU has {free / GIB:.1f} GiB free")
        return best

    def need_kernels(self) -> None:
        self.gpu()
        if self.simulated:
            self.skip("it needs kernels, and the driver is simulated")

    def need_module(self, name: str) -> None:
        if importlib.util.find_spec(name) is None:
            self.skip(f"{sys.executable} has no {name}")

    def torch_device(self, device: str) -> str:
        """Return where PyTorch should work for one of berth's devices, or skip if it cannot."""
        if not self._rehearse:
            self.need_kernels()
        self.need_module("torch")
        return "cpu" if self._rehearse else device

    def script(self, name: str, *args: object) -> list[str]:
        """Return the command that runs a file of scripts/."""
        return [sys.executable, "-B", str(HERE / "scripts" / name), *map(str, args)]

    def run(self, *command: object, env: Mapping[str, str] | None = None, statuses: Sequence[int] = (0,)) -> str:
        """Run a command with env added, and return its output. Another exit status fails."""
        words = [str(word) for word in command]
        env = {**os.environ, **(env or {})}
        done = subprocess.run(words, env=env, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode not in statuses:
            raise Failed(f"{' '.join(words)} exited with {done.returncode}:\n{(done.stdout + done.stderr)[-3000:]}")
        return done.stdout

    def json(self, *command: object, env: Mapping[str, str] | None = None) -> Any:
        return json.loads(self.run(*command, env=env))

    def start(self, *command: object, log: str) -> subprocess.Popen[bytes]:
        """Start a command with its output in a file. The runner ends it after the check."""
        with open(log, "wb") as out:
            return subprocess.Popen([str(word) for word in command], stdout=out, stderr=out)

    def wait_for(self, done: Callable[[], object]) -> None:
        """Wait for a state. The check's time limit is the only one."""
        while not done():
            time.sleep(0.05)
