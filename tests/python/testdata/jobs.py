"""Jobs are submitted, waited for, read, cancelled and listed."""

import datetime
import pathlib
import sys

import berth
from machine import eventually, raises

say = "import os, sys; print(sys.argv[1:], os.environ['WORD'], os.getcwd())"
first = berth.submit([sys.executable, "-c", say, 0.5, pathlib.Path("a b")], "1GiB", env={"WORD": "$x"}, cwd="/", group="g")
second = berth.submit("echo one; echo two; exit 124", "1GiB", after=first, name="<b>\x1b[2J", group="g")
assert second.wait() == 124 and (second.state, second.cause) == ("failed", "exit")
assert first.wait(timeout=datetime.timedelta(minutes=1)) == 0 and first.state == "done"
assert "['0.5', 'a b'] $x /" in first.logs() and "one" not in second.logs(tail=1)

listed = berth.jobs(group="g")
assert set(listed) == {first, second} and berth.jobs(failed=True) == [second]
assert "&lt;b&gt;" in listed._repr_html_() and "<b>" not in listed._repr_html_() and "\x1b" not in repr(listed)

second.retry()
assert second.wait() == 124 and second.attempts == 2

endless = berth.submit(["sleep", "600"], "1GiB")
raises(berth.Timeout, "gave up", endless.wait, timeout=0.05)
eventually(lambda: endless.state == "running")
endless.cancel()
assert endless.wait() != 0 and berth.Job(endless.id).state == "cancelled"

raises(berth.Error, "no-such-program", berth.submit, ["no-such-program"], "1GiB")
raises(berth.Error, "never fit", berth.submit, ["sleep", "0"], "1TiB")
raises(berth.Error, "nonesuch", berth.Job("nonesuch").wait)
