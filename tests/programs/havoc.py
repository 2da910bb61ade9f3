#!/usr/bin/env python3
"""Kills, stops, upgrades and questions the lab's only server, directed like peer.py."""

import glob
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

ROLES = ["keeper", "spare", "worker", "controller", "porter"]
PATIENCE = 20


def until(what, attempt):
    deadline = time.monotonic() + PATIENCE
    while not (result := attempt()):
        if time.monotonic() > deadline:
            sys.exit(f"never happened: {what}")
        time.sleep(0.001)
    return result


def name_and_state(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            name, rest = stat.read().split("(", 1)[1].rsplit(")", 1)
    except (OSError, IndexError):
        return "", "X"
    return name, rest.split()[0]


def lives(pid):
    return name_and_state(pid)[1] not in "XZ"


def exchange(request):
    [path] = glob.glob(os.environ["XDG_RUNTIME_DIR"] + "/netweir/*.sock")
    with socket.socket(socket.AF_UNIX) as control:
        control.settimeout(PATIENCE)
        control.connect(path)
        control.sendall(request)
        return control.makefile().readline().strip()


def whole_server():
    """The pid of each role, if all are filled."""
    try:
        answer = exchange(b'{"version": 1, "request": "status"}\n')
    except (ConnectionResetError, BrokenPipeError):
        return None
    if not answer:
        return None
    status = json.loads(answer)["ok"]
    pids = {role: status[f"{role}_pid"] for role in ROLES}
    named = all(name_and_state(pid)[0] == f"weir-{role}" for role, pid in pids.items())
    return pids if named and all(map(lives, pids.values())) else None


def whole_shelf():
    """The two pids, the elder first. The lab has its own pid namespace."""
    pids = sorted(int(entry) for entry in os.listdir("/proc") if entry.isdigit())
    shelf = [pid for pid in pids if name_and_state(pid)[0] == "weir-shelf" and lives(pid)]
    return shelf if len(shelf) == 2 else None


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    until(f"process {pid} dies", lambda: not lives(pid))


class Havoc:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.stopped = []

    def _pids(self):
        return until("the server has all its processes", whole_server)

    def pid(self, role):
        return self._pids()[role]

    def pause(self):
        time.sleep(self.random.uniform(0.005, 0.030))

    def kill(self, *roles):
        """Kills one of these, and answers with which."""
        role = self.random.choice(roles)
        pid = self.pid(role)
        self.pause()
        kill(pid)
        return role

    def kill_shelf(self, index):
        kill(until("the shelf has two processes", whole_shelf)[int(index)])
        until("the shelf has two processes again", whole_shelf)

    def stop(self, *roles):
        pids = self._pids()
        self.stopped = [pids[role] for role in roles or ROLES]
        for pid in self.stopped:
            os.kill(pid, signal.SIGSTOP)
        until("they stop", lambda: all(name_and_state(pid)[1] == "T" for pid in self.stopped))

    def resume(self):
        for pid in self.stopped:
            os.kill(pid, signal.SIGCONT)

    def kill_stopped(self):
        """The keeper goes last, since its children would die with it."""
        for pid in reversed(self.stopped):
            kill(pid)

    def upgrade(self, binary):
        self._pids()
        self.pause()
        subprocess.run([binary, "upgrade"], check=True, stdout=subprocess.DEVNULL)

    def request(self, *words):
        """Sends the words, with backslash escapes, to the control socket."""
        return exchange(" ".join(words).encode().decode("unicode_escape").encode("latin-1"))


def main():
    havoc = Havoc(int(sys.argv[1]))
    print("ready", flush=True)
    for line in sys.stdin:
        step, *arguments = line.split()
        answer = getattr(havoc, step)(*arguments)
        print("ok" if answer is None else answer, flush=True)


main()
