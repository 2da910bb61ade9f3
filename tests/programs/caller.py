#!/usr/bin/env python3
"""peer.py, with steps that make one system call each, and neither wait nor repeat it."""

import ctypes
import errno
import fcntl
import os
import select
import signal
import socket
import struct
from socket import AF_INET, AF_INET6, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET

from peer import PATIENCE, Peer, in_background, main

LIBC = ctypes.CDLL(None, use_errno=True)
PATH_LEVEL = 0x7765
TCP_FASTOPEN_CONNECT = 30
EVENTS = {"in": select.EPOLLIN, "out": select.EPOLLOUT, "edge": select.EPOLLET}

UNUSUAL = {
    "keepalive": (SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    "reuseaddr": (SOL_SOCKET, socket.SO_REUSEADDR, 1),
    "oobinline": (SOL_SOCKET, socket.SO_OOBINLINE, 1),
    "sndbuf": (SOL_SOCKET, socket.SO_SNDBUF, 50_000),
    "rcvbuf": (SOL_SOCKET, socket.SO_RCVBUF, 60_000),
    "linger": (SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 7)),
    "rcvtimeo": (SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 40, 0)),
    "sndtimeo": (SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 41, 0)),
    "nodelay": (IPPROTO_TCP, socket.TCP_NODELAY, 1),
    "idle": (IPPROTO_TCP, socket.TCP_KEEPIDLE, 77),
    "interval": (IPPROTO_TCP, socket.TCP_KEEPINTVL, 11),
    "probes": (IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
    "user_timeout": (IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 50_000),
    "notsent_lowat": (IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 20_000),
    "congestion": (IPPROTO_TCP, socket.TCP_CONGESTION, b"reno"),
}
UNUSUAL_IN = {
    AF_INET: {"ttl": (IPPROTO_IP, socket.IP_TTL, 33), "tos": (IPPROTO_IP, socket.IP_TOS, 16)},
    AF_INET6: {
        "hops": (IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, 33),
        "tclass": (IPPROTO_IPV6, socket.IPV6_TCLASS, 16),
    },
}


def sockaddr(address, port):
    family = AF_INET6 if ":" in address else AF_INET
    head = struct.pack("H", family) + struct.pack("!H", int(port))
    packed = socket.inet_pton(family, address)
    return head + (bytes(4) + packed + bytes(4) if family == AF_INET6 else packed + bytes(8))


class Caller(Peer):
    pestering = False

    def _call(self, function, *arguments):
        if self.pestering:
            signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        result = function(*arguments)
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.pestering = False
        if result < 0:
            raise OSError(ctypes.get_errno(), "")
        return result

    def open(self, address, *flags):
        """A TCP socket of this address's family. The flags are "nonblocking" and "inheritable"."""
        self._open(address, socket.SOCK_STREAM).setblocking("nonblocking" not in flags)
        self.socket.set_inheritable("inheritable" in flags)

    def bind(self, address, port):
        self.socket.bind((address, int(port)))

    def dial(self, address, port):
        raw = sockaddr(address, port)
        self._call(LIBC.connect, self.socket.fileno(), raw, len(raw))

    def outcome(self):
        """Of a connection that is in progress."""
        select.select([], [self.socket], [], PATIENCE)
        return errno.errorcode.get(self.socket.getsockopt(SOL_SOCKET, socket.SO_ERROR))

    def take(self, *flags):
        """`accept4`, with the flags of `open`. Answers with the client's address."""
        bits = socket.SOCK_NONBLOCK * ("nonblocking" in flags)
        bits |= socket.SOCK_CLOEXEC * ("inheritable" not in flags)
        raw, size = ctypes.create_string_buffer(128), ctypes.c_int(128)
        fd = self._call(LIBC.accept4, self.listener.fileno(), raw, ctypes.byref(size), bits)
        # With a default timeout, Python would change the socket's flags.
        socket.setdefaulttimeout(None)
        self.socket = socket.socket(fileno=fd)
        socket.setdefaulttimeout(PATIENCE)
        self.opened.append(self.socket)
        client = self.socket.getpeername()[:2]
        return client[0] if raw[: size.value] == sockaddr(*client) else "another address"

    def take_when_ready(self, *flags):
        self.events()
        return self.take(*flags)

    def block(self, yes):
        self.socket.setblocking(yes == "yes")

    def flags(self):
        fd = self.socket.fileno()
        blocks = not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_NONBLOCK
        return f"{'blocking' if blocks else 'nonblocking'} inheritable={os.get_inheritable(fd)}"

    def ends(self):
        return "{} to {} {}".format(self.socket.getsockname()[0], *self.socket.getpeername())

    def send_timeout(self, microseconds):
        self.socket.setsockopt(
            SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, int(microseconds))
        )

    def _unusual(self):
        return {**UNUSUAL, **UNUSUAL_IN[self.socket.family]}

    def set_unusual_options(self):
        for option in self._unusual().values():
            self.socket.setsockopt(*option)

    def options(self):
        return {
            name: self.socket.getsockopt(level, number, 16).hex()
            for name, (level, number, _) in self._unusual().items()
        }

    def connect_with_first_send(self):
        self.socket.setsockopt(IPPROTO_TCP, TCP_FASTOPEN_CONNECT, 1)

    def choose(self, path):
        self.socket.setsockopt(PATH_LEVEL, 1, {"frames": 1, "sockets": 2}[path])

    def duplicate(self):
        self.opened.append(self.socket.dup())

    def use_duplicate(self):
        self.socket.close()
        self.socket = self.opened[-1]

    def respond(self, text):
        self.send(f"HTTP/1.0 200 OK\r\nContent-Length: {len(text) + 1}\r\n\r\n{text}\n")

    def watch(self, *events):
        """Adds the socket to a new epoll."""
        self.epoll = select.epoll()
        self.epoll.register(self.socket, sum(EVENTS[event] for event in events))

    def rewatch(self, *events):
        self.epoll.modify(self.socket, sum(EVENTS[event] for event in events))

    def unwatch(self):
        self.epoll.unregister(self.socket)

    def events(self, seconds=PATIENCE):
        ready = self.epoll.poll(float(seconds))
        names = [name for _, bits in ready for name, bit in EVENTS.items() if bits & bit]
        return " ".join(names) or "nothing"

    def pester(self, manner):
        """Makes signals arrive all through the next `dial` or `take`.

        With "restarting", the handler has SA_RESTART, and the third signal prints "pestered".
        """
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.siginterrupt(signal.SIGALRM, manner != "restarting")
        if manner == "restarting":
            reader, writer = os.pipe2(os.O_CLOEXEC)
            os.set_blocking(writer, False)
            signal.set_wakeup_fd(writer)

            def report():
                for _ in range(3):
                    os.read(reader, 1)
                print("pestered", flush=True)

            # The thread inherits the mask.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            in_background(report)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        self.pestering = True


main(Caller())
