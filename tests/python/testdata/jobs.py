"""Jobs are submitted, waited for, read, cancelled and listed."""

import datetime
import pathlib
import sys

import berth
from machine import eventually, raises

say = "import os, sys; print(sys.argv[1:], os.environ['WORD'], os.getcwd(), sys.prefix)"
first = berth.submit(["python", "-c", say, 0.5, pathlib.Path("a b")], "1GiB", env={"WORD": "$x"}, cwd="/", group="g")
second = berth.submit("echo one; echo two; exit 124", "1GiB", after=first, name="<b>\x1b[2J", group="g")
assert second.wait() == 124 and (second.state, second.cause) == ("failed", "exit")
assert first.wait(timeout=datetime.timedelta(minutes=1)) == 0 and first.state == "done"
assert f"['0.5', 'a b'] $x / {sys.prefix}" in first.logs() and "one" not in second.logs(tail=1)

listed = berth.jobs(group="g")
assert set(listed) == {first, second} and berth.jobs(failed=True) == [second]
assert "&lt;b&gt;" in listed._repr_html_() and "<b>" not in listed._repr_html_() and "\x1b" not in repr(listed)

second.retry()
assert second.wait() == 124 and second.attempts == 2

endless = berth.submit(["sleep", "120"], "1GiB", after=None, env={"SEED": 1}, cwd="~")
raises(berth.Timeout, "gave up", endless.wait, timeout=0.05)
eventually(lambda: endless.state == "running")
listed = berth.jobs()[-1]
assert listed == endless and len(listed.history) == 1
endless.cancel()
eventually(lambda: listed.state == "cancelled")
assert endless.wait() != 0 and berth.Job(endless.id).state == "cancelled"

raises(berth.Error, "no-such-program", berth.submit, ["no-such-program"], "1GiB")
raises(berth.Error, "no command", berth.submit, " ")
raises(berth.Error, "./no-such-script", berth.submit, pathlib.Path("no-such-script"))
raises(berth.Error, "folder 'nowhere'", berth.submit, ["sleep", "0"], cwd=pathlib.Path("nowhere"))
raises(berth.Error, "never fit", berth.submit, ["sleep", "0"], "1TiB")
raises(berth.Error, "nonesuch", berth.Job("nonesuch").wait)
