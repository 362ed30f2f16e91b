"""Runs berth's hardware checks in under 8 minutes, and writes report.md and report.json.

It goes on after a failure, and exits with 1 if there was one. It uses much of a GPU's free
memory and a ledger of its own, so give it GPUs that nobody else needs meanwhile.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from kit import HERE, TIME_LIMIT, Failed, Kit, Skipped, load_checks

REPORT_VERSION = 1
Result = dict  # one check's part of the report


def describe_machine(options: argparse.Namespace) -> dict[str, Any]:
    """Return what the checks and the report need to know. A broken driver leaves no GPUs."""
    machine: dict[str, Any] = {"system": platform.platform(), "python": platform.python_version(), "gpus": [], "problem": None}
    try:
        machine["berth"] = subprocess.check_output(["berth", "version"], text=True, timeout=10).strip()
        listed = subprocess.run(["berth", "devices", "--json"], capture_output=True, text=True, timeout=60, check=True)
        machine["gpus"] = [d for d in json.loads(listed.stdout)["devices"] if d["device"] != "cpu"]
        machine["problem"] = listed.stderr.strip() or None
    except (OSError, subprocess.SubprocessError) as e:
        machine["problem"] = str(e)
    machine["simulated"] = any(gpu["simulated"] for gpu in machine["gpus"])
    machine["small"] = options.small
    machine["rehearse"] = options.rehearse
    return machine


def serve(name: str) -> None:
    """Be the process of one check, in its scratch folder."""
    with open("events", "w") as events:
        kit = Kit(json.loads(Path("machine").read_text()), events)
        status, detail = "passed", ""
        try:
            load_checks()[name].check(kit)
        except Skipped as e:
            status, detail = "skipped", str(e)
        except Failed as e:
            status, detail = "failed", str(e)
        except Exception:  # noqa: BLE001 (whatever it is, it goes in the report)
            status, detail = "failed", traceback.format_exc()
        kit.send(end={"status": status, "detail": detail})


def end_group(leader: subprocess.Popen[bytes]) -> None:
    """End all that a check has started, which shares its process group."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            leader.wait(1)


def run_check(name: str, check: ModuleType, machine: dict[str, Any], seconds: float) -> Result:
    result: Result = {"name": name, "title": (check.__doc__ or name).splitlines()[0].rstrip("."), "parts": [], "tables": []}
    result.update(status="failed", detail=f"it did not finish in {seconds:.0f} s")
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="berth-kit-") as scratch:
        Path(scratch, "machine").write_text(json.dumps(machine))
        Path(scratch, "events").touch()
        env = {**os.environ, "BERTH_LEDGER_DIR": f"{scratch}/ledger", "XDG_STATE_HOME": f"{scratch}/state"}
        env.pop("BERTH_LEASE", None)
        command = [sys.executable, "-B", __file__, "--serve", name]
        process = subprocess.Popen(command, cwd=scratch, env=env, stdin=subprocess.DEVNULL, start_new_session=True)
        try:
            result["detail"] = f"its process ended with {process.wait(seconds)}"
        except subprocess.TimeoutExpired:
            pass
        finally:
            end_group(process)
        events = [json.loads(line) for line in Path(scratch, "events").read_text().split("\n")[:-1]]
    for event in events:
        result["parts"] += [event["part"]] if "part" in event else []
        result["tables"] += [event["table"]] if "table" in event else []
        result.update(event.get("end", {}))
    statuses = {part["status"] for part in result["parts"]}
    if "failed" in statuses:
        result["status"] = "failed"
    elif statuses == {"skipped"} and result["status"] == "passed":
        result["status"] = "skipped"
    result["seconds"] = round(time.monotonic() - began, 1)
    return result


def markdown_table(header: list[str], rows: list[list[Any]]) -> str:
    def cell(value: object) -> str:
        text = "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
        return " ".join(text.split()).replace("|", "\\|")

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell(value) for value in line) + " |" for line in lines)


def markdown(report: dict[str, Any]) -> str:
    machine, checks = report["machine"], report["checks"]
    blocks = ["# berth's hardware report", f"{machine.get('berth', 'berth')} on {machine['system']}, {report['date']}."]
    if machine["simulated"]:
        blocks.append("**The driver is simulated. No figure here says anything about a GPU.**")
    if machine["rehearse"]:
        blocks.append("**This is a rehearsal: PyTorch ran on the CPU.**")
    if machine["problem"]:
        blocks.append(machine["problem"])
    gpus = [[g["device"], g["name"], (g["total_bytes"] or 0) >> 20, (g["free_bytes"] or 0) >> 20] for g in machine["gpus"]]
    blocks.append(markdown_table(["Device", "Name", "Total, MiB", "Free, MiB"], gpus) if gpus else "**No GPU was found.**")
    blocks.append(markdown_table(["Check", "Result", "Seconds"], [[c["title"], c["status"], c["seconds"]] for c in checks]))
    for check in checks:
        blocks.append(f"## {check['title']}: {check['status']}")
        if check["parts"]:
            rows = [[p["name"], p["status"], p["detail"] if p["status"] == "skipped" else ""] for p in check["parts"]]
            blocks.append(markdown_table(["Part", "Result", "Why"], rows))
        details = [f"{p['name']}: {p['detail']}" for p in check["parts"] if p["status"] == "failed"] + [check["detail"]]
        blocks += ["\n".join("    " + line for line in detail.splitlines()) for detail in details if detail]
        for table in check["tables"]:
            blocks += [table["title"], markdown_table(table["header"], table["rows"])]
    return "\n\n".join(blocks) + "\n"


def main() -> int:
    checks = load_checks()
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CHECK", help="run only these, of: " + ", ".join(checks))
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the reports (default: the current one)")
    parser.add_argument("--small", action="store_true", help="use tiny sizes and no time limit for each check, as in CI")
    parser.add_argument("--rehearse", action="store_true", help="run PyTorch's parts on the CPU, to try the checks without a GPU")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
        return 0
    if not (HERE / "bin" / "berth").exists():
        parser.error("this is the kit's source; build it with tools/hardware/pack, and start the run in the folder that that makes")
    for name in set(options.names) - set(checks):
        parser.error(f"there is no check {name!r}; choose from {', '.join(checks)}")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "report.json").touch()
    except OSError as e:
        parser.error(f"cannot write the reports: {e}; name another folder with --out")

    deadline = time.monotonic() + TIME_LIMIT
    os.environ["PATH"] = f"{HERE / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    machine = describe_machine(options)
    report: dict[str, Any] = {"version": REPORT_VERSION, "date": time.strftime("%Y-%m-%d"), "machine": machine, "checks": []}
    names = options.names or list(checks)
    for i, name in enumerate(names):
        # A check may also use the time that earlier ones have left.
        kept_for_later = 0 if options.small else sum(checks[later].SECONDS for later in names[i + 1 :])
        result = run_check(name, checks[name], machine, max(1, deadline - time.monotonic() - kept_for_later))
        print(f"{result['status']:8}{result['seconds']:6.1f} s  {result['title']}", flush=True)
        report["checks"].append(result)
        report["ok"] = bool(machine["gpus"]) and all(c["status"] != "failed" for c in report["checks"])
        (options.out / "report.json").write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
        (options.out / "report.md").write_text(markdown(report), encoding="utf-8")
    if not machine["gpus"]:
        print("No GPU was found.", machine["problem"] or "")
    print(f"The report is in {options.out / 'report.md'} and report.json.")
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
