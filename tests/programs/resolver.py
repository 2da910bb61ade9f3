#!/usr/bin/env python3
"""resolver.py ADDRESS ANSWER: a DNS server on UDP and TCP.

Every name has the address ANSWER, except that long.test has 200 addresses, too many for
UDP, and missing.test does not exist.
"""

import ipaddress
import select
import socket
import struct
import sys

TYPE_FOR_VERSION = {4: 1, 6: 28}
RESPONSE, TRUNCATED, NO_SUCH_NAME = 0x8180, 0x0200, 3


def respond(query, answer, limit):
    end = query.index(0, 12) + 1
    name, question = query[12:end].lower(), query[12 : end + 4]
    (kind,) = struct.unpack_from("!H", query, end)
    flags, count = RESPONSE, 0
    if name == b"\7missing\4test\0":
        flags |= NO_SUCH_NAME
    elif kind == TYPE_FOR_VERSION[answer.version]:
        count = 200 if name == b"\4long\4test\0" else 1
    record = b"\xc0\x0c" + struct.pack("!HHIH", kind, 1, 0, len(answer.packed))
    records = b"".join(record + (answer + n).packed for n in range(count))
    if 12 + len(question) + len(records) > limit:
        flags, count, records = flags | TRUNCATED, 0, b""
    return query[:2] + struct.pack("!5H", flags, 1, count, 0, 0) + question + records


def main():
    address, answer = sys.argv[1], ipaddress.ip_address(sys.argv[2])
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    udp = socket.socket(family, socket.SOCK_DGRAM)
    udp.bind((address, 53))
    listener = socket.create_server((address, 53), family=family)
    sockets = [udp, listener]
    print("ready", flush=True)
    while True:
        for ready in select.select(sockets, [], [])[0]:
            if ready is udp:
                query, client = udp.recvfrom(4096)
                udp.sendto(respond(query, answer, 512), client)
            elif ready is listener:
                sockets.append(listener.accept()[0])
            elif length := ready.recv(2, socket.MSG_WAITALL):
                query = ready.recv(int.from_bytes(length, "big"), socket.MSG_WAITALL)
                response = respond(query, answer, 65535)
                ready.sendall(struct.pack("!H", len(response)) + response)
            else:
                sockets.remove(ready)
                ready.close()


main()
