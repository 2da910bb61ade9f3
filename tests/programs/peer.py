#!/usr/bin/env python3
"""One end of a conversation, directed by a test.

Each line of input names a method of `Peer` and its arguments. The answer is one line:
"ok", a value, or the name of the errno. Steps act on the socket that was opened last.
"""

import contextlib
import errno
import fcntl
import os
import random
import resource
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from socket import AF_INET, AF_INET6, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET

PATIENCE = 45
CHUNK = 1 << 18
SIOCATMARK = 0x8905
IP_PKTINFO = 8

# Streams repeat this block. Its length is prime, so that losing or repeating a buffer shows.
PERIOD = 1_000_003
PATTERN = random.Random(1).randbytes(PERIOD) * 2

OPTIONS = {
    "keepalive": (SOL_SOCKET, socket.SO_KEEPALIVE),
    "idle": (IPPROTO_TCP, socket.TCP_KEEPIDLE),
    "interval": (IPPROTO_TCP, socket.TCP_KEEPINTVL),
    "probes": (IPPROTO_TCP, socket.TCP_KEEPCNT),
    "nodelay": (IPPROTO_TCP, socket.TCP_NODELAY),
    "oobinline": (SOL_SOCKET, socket.SO_OOBINLINE),
    "reuseaddr": (SOL_SOCKET, socket.SO_REUSEADDR),
    "v6only": (IPPROTO_IPV6, socket.IPV6_V6ONLY),
}
# The same option's number for IPv4 and for IPv6.
IP_OPTIONS = {
    "ttl": (socket.IP_TTL, socket.IPV6_UNICAST_HOPS),
    "tos": (socket.IP_TOS, socket.IPV6_TCLASS),
    "recvttl": (12, socket.IPV6_RECVHOPLIMIT),
    "recvtos": (13, socket.IPV6_RECVTCLASS),
    "recverr": (11, 25),
    "pktinfo": (IP_PKTINFO, socket.IPV6_RECVPKTINFO),
    "mtu_discover": (10, 23),
}


def pattern(offset, length):
    start = offset % PERIOD
    return PATTERN[start : start + length]


def describe(error):
    if isinstance(error, socket.gaierror):
        names = {socket.EAI_NONAME: "EAI_NONAME", socket.EAI_AGAIN: "EAI_AGAIN"}
        return names.get(error.errno, str(error))
    return errno.errorcode.get(error.errno, "no answer")


def in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def read_exactly(stream, length):
    data = b""
    while len(data) < length and (more := stream.recv(length - len(data))):
        data += more
    return data


def stream_sizes():
    """Around every multiple of a usual MSS or MTU, and of the largest frames."""
    edges = [n * unit for unit in (1428, 1440, 1448, 1460, 1500) for n in (1, 2, 3, 44, 45)]
    edges += [536, 1220, 4096, 32768, 65483, 65520, 65536, 131072]
    return sorted({edge + step for edge in edges for step in range(-3, 4)} | {1})


def datagram_sizes(family):
    """Every size up to three fragments, a sample beyond, and the largest."""
    largest = 65507 if family == AF_INET else 65527
    return [*range(3100), *range(3100, largest, 251), *range(largest - 30, largest + 1)]


class Peer:
    def __init__(self):
        self.socket = None
        self.listener = None
        self.opened = []
        self.crowd = []
        self.sender = None
        self.ancillary = []
        self.arrived = []

    def _open(self, address, kind, options=()):
        self.socket = socket.socket(AF_INET6 if ":" in address else AF_INET, kind)
        self.opened.append(self.socket)
        self.set(*options)
        return self.socket

    # Any socket

    def set(self, *options):
        for option in options:
            name, value = option.split("=")
            if name in OPTIONS:
                key = OPTIONS[name]
            elif self.socket.family == AF_INET:
                key = IPPROTO_IP, IP_OPTIONS[name][0]
            else:
                key = IPPROTO_IPV6, IP_OPTIONS[name][1]
            self.socket.setsockopt(*key, int(value))

    def patience(self, seconds):
        socket.setdefaulttimeout(float(seconds))

    def port(self):
        return self.socket.getsockname()[1]

    def send(self, text):
        self.socket.sendall(text.encode())

    def recv(self):
        return self.socket.recv(CHUNK).decode() or "EOF"

    def hears_within(self, seconds):
        return "something" if select.select([self.socket], [], [], float(seconds))[0] else "nothing"

    def echo_messages(self, count):
        for _ in range(int(count)):
            self.socket.send(self.socket.recv(CHUNK))

    def round_trips(self, count):
        """In milliseconds, against `echo_messages`."""
        times = []
        for _ in range(int(count)):
            start = time.monotonic()
            self.socket.send(b"x")
            self.socket.recv(1)
            times.append((time.monotonic() - start) * 1000)
        return times

    def close(self):
        """Closes every socket."""
        while self.opened:
            self.opened.pop().close()

    # Streams

    def listen(self, address, port, *options):
        self.listener = self._open(address, socket.SOCK_STREAM, options)
        self.listener.bind((address, int(port)))
        self.listener.listen(4096)

    def accept(self):
        """Answers with the client's address."""
        self.socket, client = self.listener.accept()
        self.opened.append(self.socket)
        return client[0]

    def waiting(self):
        return "a client" if select.select([self.listener], [], [], 0)[0] else "nobody"

    def connect(self, address, port, *options):
        self._open(address, socket.SOCK_STREAM, options).connect((address, int(port)))

    def shutdown(self):
        self.socket.shutdown(socket.SHUT_WR)

    def reset(self):
        self.socket.setsockopt(SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()

    def pour(self, total):
        """Sends the pattern."""
        total = int(total)
        for offset in range(0, total, CHUNK):
            self.socket.sendall(pattern(offset, min(CHUNK, total - offset)))

    def pour_and_close(self, total):
        self.pour(total)
        self.close()

    def pour_and_reset(self, total):
        self.pour(total)
        self.reset()

    def pour_and_exit(self, total):
        self.pour_and_close(total)
        os._exit(0)

    def drain(self, burst="inf", pause="0"):
        """Checks the pattern to the end of the stream, pausing before each burst of bytes."""
        total = next_pause = 0
        while True:
            if total >= next_pause:
                time.sleep(float(pause))
                next_pause += float(burst)
            try:
                data = self.socket.recv(CHUNK)
            except OSError as error:
                return f"{total} bytes, {describe(error)}"
            if not data:
                return f"{total} bytes, EOF"
            if data != pattern(total, len(data)):
                return f"wrong bytes after {total}"
            total += len(data)

    def sink(self, clients):
        """Counts all that so many clients send."""
        total = 0
        streams = [self.listener.accept()[0] for _ in range(int(clients))]
        while streams:
            ready = select.select(streams, [], [], PATIENCE)[0]
            if not ready:
                return f"stalled after {total} bytes"
            for stream in ready:
                length = len(stream.recv(CHUNK))
                total += length
                if not length:
                    streams.remove(stream)
                    stream.close()
        return f"{total} bytes"

    def serve(self, clients, length):
        """Sends so many bytes to each of so many clients."""

        def send(stream):
            with stream:
                stream.sendall(pattern(0, int(length)))

        for _ in range(int(clients)):
            threading.Thread(target=send, args=[self.listener.accept()[0]]).start()

    def echo(self):
        while data := self.socket.recv(CHUNK):
            self.socket.sendall(data)

    def echo_service(self, address, port):
        """Echoes TCP and UDP on this port from now on, in the background."""
        self.listen(address, port)
        self.udp(address, port)
        listener, datagrams = self.listener, self.socket
        listener.settimeout(None)
        datagrams.settimeout(None)

        def echo_stream(stream):
            with stream, contextlib.suppress(OSError):
                while data := stream.recv(CHUNK):
                    stream.sendall(data)

        def accept():
            while True:
                in_background(echo_stream, listener.accept()[0])

        def echo_datagrams():
            while True:
                datagrams.sendto(*datagrams.recvfrom(CHUNK))

        in_background(accept)
        in_background(echo_datagrams)

    def pour_and_drain(self, total):
        """Against an echo."""
        in_background(lambda: (self.pour(total), self.shutdown()))
        return self.drain()

    def try_write_sizes(self):
        """Each write must come back before the next is made, so none can push another."""
        for size in stream_sizes():
            self.socket.sendall(pattern(size, size))
            if read_exactly(self.socket, size) != pattern(size, size):
                return f"wrong echo of {size} bytes"

    def send_urgent(self, byte):
        self.socket.send(byte.encode(), socket.MSG_OOB)

    def await_urgent(self):
        if not select.select([], [], [self.socket], PATIENCE)[2]:
            return "no urgent data"

    def recv_urgent(self):
        return os.fsdecode(self._without_waiting(lambda: self.socket.recv(1, socket.MSG_OOB)))

    def _without_waiting(self, call):
        # With a timeout, Python first waits for ordinary data.
        self.socket.setblocking(False)
        try:
            return call()
        finally:
            self.socket.settimeout(PATIENCE)

    def recv_exactly(self, length):
        return read_exactly(self.socket, int(length)).decode()

    def at_mark(self):
        return bool(struct.unpack("i", fcntl.ioctl(self.socket, SIOCATMARK, bytes(4)))[0])

    def segments_received(self):
        info = self.socket.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 144)
        return struct.unpack_from("I", info, 140)[0]

    # Many connections

    def descriptor_limit(self):
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def raise_descriptor_limit(self):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def connect_crowd(self, address, port, count):
        for _ in range(int(count)):
            self.connect(address, port)
            self.crowd.append(self.socket)

    def accept_crowd(self, count):
        self.crowd = [self.listener.accept()[0] for _ in range(int(count))]

    def echo_crowd(self):
        for stream in self.crowd:
            stream.sendall(read_exactly(stream, 8))

    def call_crowd(self):
        """Answers with the number of connections that echo their own number."""
        for number, stream in enumerate(self.crowd):
            stream.sendall(b"%8d" % number)
        return sum(read_exactly(s, 8) == b"%8d" % number for number, s in enumerate(self.crowd))

    # Datagrams

    def udp(self, address, port, *options):
        self._open(address, socket.SOCK_DGRAM, options).bind((address, int(port)))

    def aim(self, address, port):
        self.socket.connect((address, int(port)))

    def source_for(self, address):
        """The address that the routing table picks."""
        with self._open(address, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return probe.getsockname()[0]

    def sendto(self, address, port, text):
        self.socket.sendto(text.encode(), (address, int(port)))

    def send_zeros(self, length):
        self.socket.send(bytes(int(length)))

    def recvfrom(self):
        data, self.ancillary, _, self.sender = self.socket.recvmsg(CHUNK, 256)
        return f"{data.decode()} from {self.sender[0]}"

    def sender_port(self):
        return self.sender[1]

    def header_field(self):
        """The TTL or TOS of the last datagram, whichever the socket asked for."""
        [(_, _, value)] = self.ancillary
        return int.from_bytes(value, sys.byteorder)

    def reply(self, text):
        """With pktinfo=1, from the address that was asked."""
        self.socket.sendmsg([text.encode()], self.ancillary, 0, self.sender)

    def recv_error(self):
        """The next ICMP error, and who sent it. Needs recverr=1."""
        poller = select.poll()
        poller.register(self.socket, select.POLLERR)
        poller.poll(PATIENCE * 1000)
        message = self._without_waiting(lambda: self.socket.recvmsg(64, 256, socket.MSG_ERRQUEUE))
        [(_, _, error)] = message[1]
        sender = error[20:24] if self.socket.family == AF_INET else error[24:40]
        name = errno.errorcode[struct.unpack_from("I", error)[0]]
        return f"{name} from {socket.inet_ntop(self.socket.family, sender)}"

    def echo_datagram_sizes(self):
        for size in datagram_sizes(self.socket.family):
            data, sender = self.socket.recvfrom(CHUNK)
            if data != pattern(size, size):
                return f"{len(data)} wrong bytes in place of {size}"
            self.socket.sendto(data, sender)

    def try_datagram_sizes(self):
        for size in datagram_sizes(self.socket.family):
            try:
                self.socket.send(pattern(size, size))
                if self.socket.recv(CHUNK) != pattern(size, size):
                    return f"wrong echo of {size} bytes"
            except OSError as error:
                return f"{describe(error)} at {size} bytes"

    def flood(self, count):
        """Sends datagrams of 1200 bytes to the last sender, at up to 20 Mbit/s."""
        self.socket.setblocking(False)
        for _ in range(int(count)):
            try:
                self.socket.sendto(bytes(1200), self.sender)
            except BlockingIOError:
                pass
            time.sleep(0.0005)
        self.socket.settimeout(PATIENCE)

    def count_flood(self):
        """The bytes that arrive until a second of silence."""
        total = len(self.socket.recv(CHUNK))
        while select.select([self.socket], [], [], 1)[0]:
            total += len(self.socket.recv(CHUNK))
        return total

    def aim_back(self):
        self.socket.connect(self.sender)

    def send_numbered(self, count, size):
        for number in range(int(count)):
            self.socket.send(b"%*d" % (int(size), number))

    def numbers(self):
        """All that have come from `send_numbered`, in the order of their arrival."""
        while select.select([self.socket], [], [], 0)[0]:
            self.arrived.append(int(self.socket.recv(CHUNK)))
        return self.arrived

    def link_bytes(self, direction):
        """All that eth0 has "sent" or "received"."""
        with open("/proc/net/dev") as table:
            [row] = [line.split() for line in table if "eth0:" in line]
        return row[{"received": 1, "sent": 9}[direction]]

    # Processes and control

    def pid(self):
        return os.getpid()

    def fd(self):
        return self.socket.fileno()

    def fork(self):
        """The child takes the steps from here on, until `leave`."""
        if child := os.fork():
            os.waitpid(child, 0)

    def leave(self):
        os._exit(0)

    def sh(self, *words):
        """Answers with a shell line's output, or with "failed:" and its errors."""
        line = ["bash", "-ec", " ".join(words)]
        done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        said = f"failed: {done.stderr}" if done.returncode else done.stdout
        return " ".join(said.split()) or None

    def request(self, path, *words):
        """Sends a line to a control socket, and answers with the server's."""
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(path)
            control.sendall(" ".join(words).encode() + b"\n")
            return control.makefile().readline().strip()

    # Names and local sockets

    def _addresses(self, name):
        return sorted({entry[4][0] for entry in socket.getaddrinfo(name, None)})

    def lookup(self, name):
        return " ".join(self._addresses(name))

    def count_addresses(self, name):
        return len(self._addresses(name))

    def listen_unix(self, path):
        """A leading @ makes the name abstract."""
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(path.replace("@", "\0"))
        self.listener.listen()
        if not path.startswith("@"):
            os.chmod(path, 0o666)

    def hang_up_on_clients(self):
        def hang_up(listener):
            while True:
                listener.accept()[0].close()

        in_background(hang_up, self.listener)

    def connect_unix(self, path):
        with socket.socket(socket.AF_UNIX) as client:
            return "ok" if client.connect_ex(path) == 0 else "unreachable"


def main(peer):
    socket.setdefaulttimeout(PATIENCE)
    print("ready", flush=True)
    for line in sys.stdin:
        step, *arguments = line.split()
        try:
            answer = getattr(peer, step)(*arguments)
        except OSError as error:
            answer = describe(error)
        print("ok" if answer is None else answer, flush=True)


if __name__ == "__main__":
    main(Peer())
