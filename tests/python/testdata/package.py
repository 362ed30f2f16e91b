"""The package and `berth claim`, on GPUs of 24 and 40 GiB. Each case runs in a process of its own."""

import contextlib
import ctypes
import io
import json
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import types

import berth
from machine import BERTH, GIB, allocate, eventually, ledger, raises, top


def test_import_is_light():
    code = "import sys; before = set(sys.modules); import berth; print(*set(sys.modules) - before)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert all(name.startswith(("berth", "__future__")) for name in imported), imported


def test_use_is_counted_once():
    with berth.claim("30GiB") as c:
        assert allocate(c.device, 10) == 40
        assert berth.select_device() == c.device and "30.0 GiB" in repr(c) and "simulated" in repr(c)
        (job,) = top()["jobs"]
        assert (job["id"], job["name"], job["used_bytes"] // GIB) == (c.id, "package.py", 10), job
        with berth.claim(8 * GIB, devices=c.device, no_wait=True):
            assert ledger() == [("running", 8), ("running", 30)]
            raises(berth.Timeout, "no room", berth.claim, "4GiB", devices=[c.device], no_wait=True)
        assert threading.active_count() == 1
    assert ledger() == [("outside", 0)] and not berth.claims() and "BERTH_LEASE" not in os.environ
    c.release()
    berth.claim("35GiB", timeout=60).release()  # which fits only with what it already holds


def test_it_stays_where_the_tensors_are():
    allocate("cuda:0", 15)
    with berth.claim("20GiB") as c:
        assert c.device == "cuda:0"
        with berth.claim("22GiB", no_wait=True) as more:
            assert more.device == "cuda:1"


def test_numbers_before_cuda_starts():
    os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES="0,1", CUDASIM_REPORT="report-%p")
    ctypes.CDLL("libcuda.so.1")  # as importing torch does
    with berth.claim("30GiB") as c:
        assert (c.device, allocate(c.device, 1)) == ("cuda:1", 40)
    assert json.loads(pathlib.Path(f"report-{os.getpid()}").read_text())["violations"] == []


def test_numbers_after_cuda_has_started():
    assert allocate("cuda:0", 1) == 40
    os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES="0")  # too late
    assert [d.total_bytes > 30 * GIB for d in berth.devices()[:2]] == [True, False]
    with berth.claim("30GiB") as c:
        assert c.device == "cuda:0"
    with berth.claim("1GiB", gpus=2) as c:
        assert sorted(c.devices) == ["cuda:0", "cuda:1"]


def test_no_gpu():
    del os.environ["LD_LIBRARY_PATH"]
    for size in ("64MiB", None):
        with berth.claim(size) as c:
            assert c.device == berth.select_device() == berth.task().device == "cpu"
    assert berth.cores() >= berth.workers() == 1 and berth.task().world_size == 1
    assert "<table" in berth.devices()._repr_html_() and "<table" in berth.task()._repr_html_()


def test_inside_a_job():
    code = "import berth; print(berth.claim('8GiB', no_wait=True).device)"
    for flags, device in ((["--mem=38GiB"], "cuda:0"), (["--devices=cpu"], "cpu")):
        command = [BERTH, "run", *flags, "--", sys.executable, "-c", code.replace("8GiB", "8MiB")]
        assert subprocess.check_output(command, text=True).strip() == device
    with berth.claim("38GiB"):
        subprocess.run([BERTH, "run", "--no-wait", "--mem=30GiB", "--", "sleep", "0"], check=True)


def test_errors():
    raises(berth.Error, "20 bananas", berth.claim, "20 bananas")
    raises(berth.Error, "give a unit", berth.claim, 20)
    raises(berth.Error, "never fit", berth.claim, "1TiB")
    raises(berth.Error, "--tiemout", berth.claim, "1GiB", tiemout=1)
    for pid, words in (("4194304", "no process"), ("-1", "no process")):
        done = subprocess.run([BERTH, "claim", "--pid", pid, "--mem=1GiB"], capture_output=True, text=True, check=False)
        assert done.returncode == 125 and words in done.stderr, done
    assert ledger() == []


def test_waiting_shows_the_place():
    with berth.claim("30GiB"), contextlib.redirect_stderr(io.StringIO()) as said:
        raises(TimeoutError, "gave up", berth.claim, "30GiB", timeout=0.2)
        assert "1st in line" in said.getvalue() and "already holds" in said.getvalue(), said.getvalue()
        assert ledger() == [("running", 30)]


def test_release_frees_memory_first():
    seen = []
    cuda = types.SimpleNamespace(
        is_initialized=lambda: True,
        device=lambda name: contextlib.nullcontext(seen.append(name)),
        empty_cache=lambda: seen.append(ledger()),
    )
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    berth.claim("1GiB", devices={1}).release()
    assert seen == ["cuda:1", [("running", 1)]] and ledger() == []


def test_a_thread_waits_for_a_claim_that_is_being_released():
    def ask_meanwhile():
        raises(berth.Timeout, "gave up", berth.claim, "39GiB", timeout=0.05)  # and is not refused as one inside it

    cuda = types.SimpleNamespace(is_initialized=ask_meanwhile)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    with berth.claim("30GiB"):
        pass


def test_a_copy_cannot_release():
    with berth.claim("1GiB") as c:
        pickle.loads(pickle.dumps(c)).release()
        child = os.fork()
        if child == 0:
            c.release()
            os._exit(0)
        os.waitpid(child, 0)
        assert ledger() == [("running", 1)]


def test_children_keep_it():
    reader, writer = os.pipe()
    parent = os.fork()
    if parent == 0:
        os.setsid()
        os.close(writer)
        c = berth.claim("30GiB")
        berth.claim("1GiB", devices=c.device)
        if os.fork() == 0:
            allocate(c.device, 20)
            os.read(reader, 1)
        os._exit(0)
    os.waitpid(parent, 0)
    eventually(lambda: sum(job["used_bytes"] or 0 for job in top()["jobs"] if job["state"] == "running") // GIB == 20)
    assert ledger() == [("running", 1), ("running", 30)]
    os.close(writer)
    eventually(lambda: ledger() == [])


def test_a_submitted_job_does_not_keep_it():
    reader, writer = os.pipe()
    if os.fork() == 0:
        berth.claim("30GiB")
        os.write(writer, berth.submit(["sleep", "120"], "2GiB").id.encode())
        os._exit(0)
    os.wait()
    eventually(lambda: ledger() == [("running", 2)])
    berth.Job(os.read(reader, 100).decode()).cancel()


def test_it_warns_and_never_kills():
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        c = berth.claim("1GiB", time=0.1, devices=1)
        allocate(c.device, 5)
        allocate("cuda:0", 2)
        warnings = (b"more than its claim", b"--time", b"on cuda:0, but claim")
        eventually(lambda: all(words in os.pread(log.fileno(), 4096, 0) for words in warnings))
        subprocess.run([BERTH, "cancel", c.id], check=True)
        eventually(lambda: ledger() == [("outside", 0)] and not berth.claims())
        assert b"was cancelled" in os.pread(log.fileno(), 4096, 0)


def test_the_holder_keeps_no_descriptor():
    reader, writer = os.pipe()
    os.set_inheritable(writer, True)
    with berth.claim("1GiB"):
        os.close(writer)
        os.set_blocking(reader, False)
        assert os.read(reader, 1) == b""


def test_in_a_daemon():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    saved = [os.dup(fd) for fd in range(3)]
    os.closerange(0, 3)
    try:
        c = berth.claim("1GiB")
    finally:
        for fd, copy in enumerate(saved):
            os.dup2(copy, fd)
    assert ledger() == [("running", 1)] and berth.claims() == [c]
    c.release()
    assert ledger() == []


def test_a_killed_holder():
    c = berth.claim("1GiB")
    os.kill(c._holder.pid, signal.SIGKILL)
    c._holder.wait()
    assert ledger() == [("running", 1)]
    c.release()
    assert ledger() == []


def test_the_command():
    outside_any_claim = dict(os.environ)

    def start():
        command = [BERTH, "claim", "--pid", str(held.pid), "--mem=30GiB", "--json"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, env=outside_any_claim)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as held:
        with start() as holder:
            assert json.loads(holder.stdout.readline())["pid"] == held.pid
            holder.send_signal(signal.SIGINT)
        assert holder.returncode == 0 and ledger() == [] and held.poll() is None
        with berth.claim("30GiB"), start() as waiter:
            eventually(lambda: ("waiting", 30) in ledger())
            held.kill()
        assert waiter.returncode == 125


def test_last_checkpoint():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        root = pathlib.Path("-odd\nname")
        assert berth.last_checkpoint(root) is None
        root.mkdir()
        (root / "w1.npz").write_text("some weights")
        raises(berth.CheckpointError, "--pattern 'w*.npz'", berth.last_checkpoint, root)
        assert berth.last_checkpoint(root, "w*.npz", verify=True) == root / "w1.npz"
        (root / "a.ckpt").touch()
        raises(berth.CheckpointError, "broken", berth.last_checkpoint, root)


for name, case in list(globals().items()):
    if name.startswith("test_"):
        pid = os.fork()
        if pid == 0:
            try:
                case()
                os._exit(0)
            finally:
                traceback.print_exc(file=sys.stdout)
                sys.stdout.flush()
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0, name
        eventually(lambda: ledger() == [])
