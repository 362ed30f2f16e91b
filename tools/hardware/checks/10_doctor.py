"""berth doctor --test."""

import json

from kit import Kit

SECONDS = 25


def check(k: Kit) -> None:
    # Two GPUs show all that eight would, copies between them included.
    devices = ",".join(gpu["device"] for gpu in k.gpus[:2]) or "cpu"
    report = json.loads(k.run("berth", "doctor", "--device", devices, "--timeout", "10m", "--json", statuses=(0, 1)))
    findings = [("machine", f) for f in report["checks"]]
    tests = report["tests"] or []
    findings += [(test["device"], f) for test in tests for f in test["checks"]]
    k.table("Findings", ["Of", "Check", "Status", "Detail"], [[of, f["check"], f["status"], f["detail"]] for of, f in findings])

    rates = ["write", "read", "locked_write", "locked_read", "copy"]
    k.table(
        "Speed",
        ["Device", *(f"{rate}, GiB/s" for rate in rates), "berth's alloc, ns", "driver's alloc, ns"],
        [
            [t["device"], *((t[f"{r}_bytes_per_second"] or 0) / 2**30 for r in rates), t["berth_alloc_ns"], t["driver_alloc_ns"]]
            for t in tests
        ],
    )
    k.require(report["ok"], "doctor found a fault; see its findings")
