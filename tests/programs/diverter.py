#!/usr/bin/env python3
"""A program for `weir divert`, for UDP over IPv4. It writes big-endian pcap with nanoseconds.

diverter.py shout           Makes the data upper case, and drops what says "drop".
diverter.py forge ADDRESS   Sends before each datagram a copy from ADDRESS that says "FAKE".
diverter.py redirect PORT   Sends to PORT what says "move".
"""

import socket
import struct
import sys

SOURCE, UDP, DATA = 26, 34, 42


def frames():
    sys.stdin.buffer.read(24)
    while header := sys.stdin.buffer.read(16):
        yield bytearray(sys.stdin.buffer.read(struct.unpack("=4I", header)[2]))


def write(frame):
    sys.stdout.buffer.write(struct.pack(">4I", 0, 0, len(frame), len(frame)) + frame)
    sys.stdout.buffer.flush()


def shout(frame):
    if frame[DATA:] != b"drop":
        write(frame[:DATA] + frame[DATA:].upper())


def forge(frame, address):
    write(frame[:SOURCE] + socket.inet_aton(address) + frame[SOURCE + 4 : DATA] + b"FAKE")
    write(frame)


def redirect(frame, port):
    if frame[DATA:] == b"move":
        struct.pack_into("!H", frame, UDP + 2, int(port))
    write(frame)


def main():
    action = {"shout": shout, "forge": forge, "redirect": redirect}[sys.argv[1]]
    sys.stdout.buffer.write(struct.pack(">IHH4I", 0xA1B23C4D, 2, 4, 0, 0, 65535, 1))
    for frame in frames():
        action(frame, *sys.argv[2:])


main()
