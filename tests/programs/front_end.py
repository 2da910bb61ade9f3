#!/usr/bin/env python3
"""front_end.py SOCKET: a vhost-user front end that lies. It takes steps as peer.py does."""

import mmap
import os
import select
import socket
import struct
import sys
import time

SIZE, RING, BUFFERS = 1 << 20, 8, 0x10000
NEXT, WRITABLE, INDIRECT = 1, 2, 4
QUESTION = bytes.fromhex(
    "ffffffffffff 525400000001 0806 0001080006040001 525400000001 0a00020f 000000000000 0a000202"
)


class FrontEnd:
    def connect(self, claimed=SIZE):
        """Sets both queues up, in a memory of which it claims so many bytes."""
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(sys.argv[1])
        self.file = os.memfd_create("memory")
        os.ftruncate(self.file, SIZE)
        self.memory, self.offered = mmap.mmap(self.file, SIZE), [0, 0]
        self.kicks = [os.eventfd(0), os.eventfd(0)]
        self._ask(2, struct.pack("Q", 1 << 32))
        self._ask(5, struct.pack("5Q", 1, 0, int(claimed), 0, 0), self.file)
        for queue in 0, 1:
            start = queue * 0x1000
            self._ask(8, struct.pack("II", queue, RING))
            self._ask(9, struct.pack("5Q", queue, start, start + 0x800, start + 0x400, 0))
            self._ask(12, struct.pack("Q", queue), self.kicks[queue])

    def _ask(self, request, body, *fds):
        socket.send_fds(self.socket, [struct.pack("III", request, 9, len(body)) + body], fds)
        if not self.socket.recv(20):
            raise ConnectionResetError

    def _offer(self, queue, address, size, flags, following=0, count=1):
        start = queue * 0x1000
        struct.pack_into("QIHH", self.memory, start, address, size, flags, following)
        self.offered[queue] += count
        struct.pack_into("H", self.memory, start + 0x402, self.offered[queue])
        os.eventfd_write(self.kicks[queue], 1)

    def _await(self, queue):
        deadline = time.monotonic() + 20
        used = queue * 0x1000 + 0x802
        while struct.unpack_from("H", self.memory, used)[0] != self.offered[queue]:
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.001)

    def send_descriptor(self, *fields):
        self._offer(1, *(int(field, 0) for field in fields))
        self._await(1)

    def ask_for_gateway(self):
        """Answers with the operation and the sender of the first ARP message that comes."""
        self.memory[BUFFERS + 12 : BUFFERS + 12 + len(QUESTION)] = QUESTION
        self.send_descriptor(str(BUFFERS), str(12 + len(QUESTION)), "0")
        while True:
            self._offer(0, 2 * BUFFERS, 2048, WRITABLE)
            self._await(0)
            frame = self.memory[2 * BUFFERS + 12 :][:42]
            if frame[12:14] == b"\x08\x06":
                return f"{frame[21]} {socket.inet_ntoa(frame[28:32])}"

    def overrun(self):
        self._offer(1, BUFFERS, 60, 0, count=RING + 1)

    def shrink(self):
        """Takes the memory away, and waits until the back end has hung up."""
        os.ftruncate(self.file, 0)
        os.eventfd_write(self.kicks[1], 1)
        if not select.select([self.socket], [], [], 20)[0]:
            raise TimeoutError

    def close(self):
        self.socket.close()


front_end = FrontEnd()
print("ready", flush=True)
for line in sys.stdin:
    name, *arguments = line.split()
    try:
        print(getattr(front_end, name)(*arguments) or "ok", flush=True)
    except OSError as error:
        print(type(error).__name__, flush=True)
