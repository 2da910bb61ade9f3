#!/usr/bin/env python3
"""What becomes of an `accept` that waits. Each case prints what a native one would."""

import errno
import os
import resource
import signal
import socket
import sys
import threading
import time


def listener():
    return socket.create_server(("127.0.0.1", 0))


def in_a_thread(work):
    """Returns once it is blocked."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    time.sleep(0.3)
    return thread


def child_in_accept():
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        server = listener()
        in_a_thread(server.accept)
        theirs.send(str(server.getsockname()[1]).encode())
        time.sleep(30)
        os._exit(0)
    return child, int(ours.recv(8))


def stopped_and_killed():
    child, port = child_in_accept()
    os.kill(child, signal.SIGSTOP)
    print("stopped" if os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]) else "ended")
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    child, port = child_in_accept()
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    print(errno.errorcode.get(socket.socket().connect_ex(("127.0.0.1", port))))


def out_of_descriptors():
    server = listener()
    client = socket.create_connection(server.getsockname())
    client.send(b"kept")
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
    spare = []
    try:
        while True:
            spare.append(os.dup(0))
    except OSError:
        pass
    try:
        server.accept()
    except OSError as error:
        print(errno.errorcode[error.errno])
    os.close(spare.pop())
    print(server.accept()[0].recv(8).decode())


def closed_meanwhile():
    server = listener()
    address = server.getsockname()
    thread = in_a_thread(lambda: print(socket.socket(fileno=server._accept()[0]).recv(8).decode()))
    os.dup2(0, server.fileno())
    socket.create_connection(address).send(b"served")
    thread.join()


globals()[sys.argv[1]]()
