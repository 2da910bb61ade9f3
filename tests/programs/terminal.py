#!/usr/bin/env python3
"""A person at a terminal with an interactive shell, which the arguments may name.

Answers each line of input with one line.

type TEXT        types TEXT and Enter
control LETTER   presses Ctrl and LETTER
resize ROWS COLUMNS
see TEXT         waits until TEXT appears after what was last seen
"""

import fcntl
import os
import pty
import select
import struct
import sys
import termios
import time

PATIENCE = 45


def main():
    child, terminal = pty.fork()
    if child == 0:
        os.environ.update(PS1="prompt> ", TERM="dumb", HISTFILE="")
        shell = sys.argv[1:] or ["bash", "--norc", "--noediting", "-i"]
        os.execvp(shell[0], shell)
    screen = b""
    print("ready", flush=True)
    for line in sys.stdin:
        step, _, text = line.rstrip("\n").partition(" ")
        answer = "ok"
        if step == "type":
            os.write(terminal, text.encode() + b"\n")
        elif step == "control":
            os.write(terminal, bytes([ord(text) & 0x1F]))
        elif step == "resize":
            size = struct.pack("4H", *map(int, text.split()), 0, 0)
            fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)
        elif step == "see":
            deadline = time.monotonic() + PATIENCE
            while text.encode() not in screen and time.monotonic() < deadline:
                if select.select([terminal], [], [], 1)[0]:
                    screen += os.read(terminal, 4096)
            before, found, screen = screen.partition(text.encode())
            if not found:
                answer = f"saw only {before!r}"
        else:
            answer = "no such step"
        print(answer, flush=True)


main()
