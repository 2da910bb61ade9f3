#!/usr/bin/env python3
"""HTTP requests that are sent in scraps, for testing what the rules read.

scraps.py serve ADDRESS PORT      Answers with each body's digest. A line of input gets the hosts.
scraps.py ask ADDRESS PORT SEED   Until a line of input: connections that end in a forbidden host.
scraps.py urgent ADDRESS PORT     A Host header with an urgent byte in its name.
"""

import hashlib
import random
import select
import socket
import sys
import threading

hosts = set()


def digest(body):
    return hashlib.sha256(body).hexdigest().encode()


def answer(stream):
    with stream, stream.makefile("rb") as lines:
        try:
            while lines.readline().endswith(b"\n"):
                length = 0
                while (line := lines.readline()) != b"\r\n":
                    if not line.endswith(b"\n"):
                        return
                    name, _, value = line.decode().partition(":")
                    if name == "Host":
                        hosts.add(value.strip())
                    elif name == "Content-Length":
                        length = int(value)
                stream.sendall(digest(lines.read(length)))
        except OSError:
            pass


def serve(address):
    listener = socket.create_server(address)

    def accept():
        while True:
            threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    print("ready", flush=True)
    for _ in sys.stdin:
        print(*sorted(hosts), flush=True)


def request(stream, dice, host):
    body = dice.randbytes(dice.choice([0, 10, 5000, 300_000]))
    head = f"POST / HTTP/1.1\r\nContent-Length: {len(body)}\r\nHost: {host}\r\n\r\n".encode()
    while head:
        size = dice.randint(1, 30)
        stream.sendall(head[:size])
        head = head[size:]
    stream.sendall(body)
    return stream.recv(64, socket.MSG_WAITALL) == digest(body)


def ask(address, dice):
    print("ready", flush=True)
    connections = 0
    while not connections or not select.select([sys.stdin], [], [], 0)[0]:
        with socket.create_connection(address) as stream:
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not all(request(stream, dice, "good.test") for _ in range(dice.randrange(8))):
                return "a wrong digest"
            try:
                request(stream, dice, "bad.test")
                stream.recv(1)
            except ConnectionError:
                connections += 1
            else:
                return "no reset"
    return "all were reset"


def urgent(address):
    with socket.create_connection(address) as stream:
        try:
            stream.sendall(b"GET / HTTP/1.1\r\nHost: good.test\r\nHo")
            stream.send(b"X", socket.MSG_OOB)
            stream.sendall(b"st: bad.test\r\n\r\n")
            return f"{len(stream.recv(64))} bytes"
        except ConnectionError:
            return "reset"


def main():
    mode, address = sys.argv[1], (sys.argv[2], int(sys.argv[3]))
    if mode == "serve":
        serve(address)
    elif mode == "urgent":
        print(urgent(address))
    else:
        print(ask(address, random.Random(sys.argv[4])), flush=True)


main()
