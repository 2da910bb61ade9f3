#!/usr/bin/env python3
"""Writes one Ethernet frame, without checksums.

forge.py udp SOURCE PORT DESTINATION PORT TEXT
forge.py tcp FILE.pcap TEXT     the segment that would follow the file's last one with data
"""

import ipaddress
import os
import struct
import sys


def frame(source, destination, protocol, message):
    if len(source) == 4:
        header = b"\x08\x00" + struct.pack("!BxH4xBB2x", 0x45, 20 + len(message), 64, protocol)
    else:
        header = b"\x86\xdd" + struct.pack("!B3xHBB", 0x60, len(message), protocol, 64)
    return bytes(12) + header + source + destination + message


def udp(source, source_port, destination, port, text):
    message = struct.pack("!4H", int(source_port), int(port), 8 + len(text), 1) + text.encode()
    ends = [ipaddress.ip_address(address).packed for address in (source, destination)]
    return frame(*ends, 17, message)


def tcp(file, text):
    with open(file, "rb") as capture:
        capture.read(24)
        while header := capture.read(16):
            packet = capture.read(struct.unpack("=4I", header)[2])[14:]
            size = (packet[32] >> 4) * 4
            if len(packet) > 20 + size:
                ends, head, data = packet[12:20], packet[20 : 20 + size], packet[20 + size :]
    sequence = (int.from_bytes(head[4:8], "big") + len(data)) % (1 << 32)
    segment = head[:4] + sequence.to_bytes(4, "big") + head[8:] + text.encode()
    return frame(ends[:4], ends[4:], 6, segment)


os.write(1, {"udp": udp, "tcp": tcp}[sys.argv[1]](*sys.argv[2:]))
