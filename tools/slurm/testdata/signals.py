"""Writes the name of each signal that arrives to the file "signals", and ends after SIGHUP."""

import signal

wanted = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
with open("signals", "a", buffering=1) as log:
    print("ready", file=log)
    last = None
    while last != signal.SIGHUP:
        last = signal.Signals(signal.sigwait(wanted))
        print(last.name, file=log)
