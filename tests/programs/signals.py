#!/usr/bin/env python3
"""Prints the name of each signal that it gets, and exits with 42 after SIGTERM."""

import os
import signal
import sys
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH

WATCHED = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH}

signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED)
print("ready", flush=True)
while True:
    number = signal.Signals(signal.sigwaitinfo(WATCHED).si_signo)
    size = ""
    if number == SIGWINCH and os.isatty(0):
        columns, rows = os.get_terminal_size(0)
        size = f" {rows}x{columns}"
    print(number.name + size, flush=True)
    if number == SIGTERM:
        sys.exit(42)
