"""A real Jupyter kernel claims, is interrupted while it waits, and is killed while it holds."""

import os
import signal

import berth
from jupyter_client.manager import KernelManager
from machine import GIB, eventually, ledger, top

manager = KernelManager(transport="ipc", ip=os.path.abspath("kernel"))
manager.start_kernel(cwd=os.path.dirname(os.path.abspath(__file__)))
client = manager.client()
client.start_channels()
client.wait_for_ready(timeout=300)


def outputs(cell):
    """Yields what a running cell shows."""
    while True:
        message = client.get_iopub_msg(timeout=300)
        if message["parent_header"].get("msg_id") != cell:
            continue
        if message["content"].get("execution_state") == "idle":
            return
        if message["msg_type"] in ("stream", "error", "execute_result"):
            yield message["content"]


def run(code, cell_id=None):
    """Runs a cell to its end. JupyterLab and VS Code send its id."""
    request = client.session.msg("execute_request", {"code": code, "silent": False}, metadata={"cellId": cell_id})
    client.shell_channel.send(request)
    shown = list(outputs(request["header"]["msg_id"]))
    assert not any("ename" in content for content in shown), shown
    return shown


try:
    run("import berth, machine")
    assert "<table" in run("berth.devices()")[0]["data"]["text/html"]

    with berth.claim("30GiB"):
        waiting = outputs(client.execute("c = berth.claim('30GiB')"))
        assert "1st in line" in next(waiting)["text"]
        assert ledger() == [("running", 30), ("waiting", 30)]
        manager.interrupt_kernel()
        assert list(waiting)[-1]["ename"] == "KeyboardInterrupt"
        assert ledger() == [("running", 30)]

    # A cell that is run again keeps its claims, or replaces them. Another cell's are left alone.
    run("other = berth.claim('1GiB')", "first")
    for _ in range(2):
        run("both = [berth.claim('20GiB', no_wait=True) for _ in 'ab']", "second")
        assert ledger() == [("running", 1), ("running", 20), ("running", 20)]
    assert "releasing" in run("c = berth.claim('35GiB', no_wait=True)", "second")[0]["text"]
    assert ledger() == [("running", 1), ("running", 35)]
    run("other.release(); c.release()")

    run("c = berth.claim('30GiB'); assert machine.allocate(c.device, 20) == 40")
    (job,) = top()["jobs"]
    assert (job["name"], job["claim_bytes"] // GIB, job["used_bytes"] // GIB) == ("notebook", 30, 20), job

    # Memory that outlives its claim is not left in silence.
    warned = outputs(client.execute("import time; c.release(); time.sleep(600)"))
    assert "still holds 20.4 GiB" in next(warned)["text"]
    manager.interrupt_kernel()
    list(warned)
    run("c = berth.claim('30GiB')")

    # An interrupt of another cell leaves the claim alone.
    sleeping = outputs(client.execute("import time; print(flush=True); time.sleep(600)"))
    next(sleeping)
    manager.interrupt_kernel()
    assert list(sleeping)[-1]["ename"] == "KeyboardInterrupt"
    run("assert berth.claims() == [c]")
    assert ledger() == [("running", 30)]

    # A warning from the claim's holder appears in the notebook.
    warned = outputs(client.execute("machine.allocate(c.device, 12); time.sleep(600)"))
    assert "more than its claim" in next(warned)["text"]

    os.kill(manager.provisioner.pid, signal.SIGKILL)
    eventually(lambda: ledger() == [])
finally:
    client.stop_channels()
    manager.shutdown_kernel(now=True)
