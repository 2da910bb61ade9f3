#!/usr/bin/env python3
"""resolver.py ADDRESS ANSWER [NAME=VALUE...] [--log FILE]: a DNS server on UDP and TCP.

Every name has the address ANSWER, except that long.test has 200 addresses, too many for
UDP, and missing.test does not exist. A NAME has its own address, or is an alias of another
name. The log gets each name that is asked for.
"""

import argparse
import ipaddress
import select
import socket
import struct

TYPE_FOR_VERSION = {4: 1, 6: 28}
RESPONSE, TRUNCATED, NO_SUCH_NAME = 0x8180, 0x0200, 3
ALIAS = 5


def spell(labels):
    size = labels[0]
    return f"{labels[1 : size + 1].decode()}.{spell(labels[size + 1 :])}".strip(".") if size else ""


def record(owner, kind, data):
    return struct.pack("!HHHIH", 0xC000 | owner, kind, 1, 0, len(data)) + data


def respond(query, options, limit):
    end = query.index(0, 12) + 1
    name, question = spell(query[12:end].lower()), query[12 : end + 4]
    print(name, file=options.log, flush=True)
    value = dict(entry.split("=") for entry in options.names).get(name, options.answer)
    owner, aliases = 12, []
    if value.endswith(".test"):
        target = b"".join(bytes([len(label)]) + label.encode() for label in value.split("."))
        aliases = [record(owner, ALIAS, target + b"\0")]
        owner, value = 12 + len(question) + 12, options.answer
    answer = ipaddress.ip_address(value)
    (kind,) = struct.unpack_from("!H", query, end)
    flags, count = RESPONSE, 0
    if name == "missing.test":
        flags |= NO_SUCH_NAME
    elif kind == TYPE_FOR_VERSION[answer.version]:
        count = 200 if name == "long.test" else 1
    answers = aliases + [record(owner, kind, (answer + n).packed) for n in range(count)]
    count, records = len(answers), b"".join(answers)
    if 12 + len(question) + len(records) > limit:
        flags, count, records = flags | TRUNCATED, 0, b""
    return query[:2] + struct.pack("!5H", flags, 1, count, 0, 0) + question + records


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("address")
    parser.add_argument("answer")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--log", type=argparse.FileType("a"), default="/dev/null")
    options = parser.parse_args()
    address = options.address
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
                udp.sendto(respond(query, options, 512), client)
            elif ready is listener:
                sockets.append(listener.accept()[0])
            elif length := ready.recv(2, socket.MSG_WAITALL):
                query = ready.recv(int.from_bytes(length, "big"), socket.MSG_WAITALL)
                response = respond(query, options, 65535)
                ready.sendall(struct.pack("!H", len(response)) + response)
            else:
                sockets.remove(ready)
                ready.close()


main()
