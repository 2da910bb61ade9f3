"""Opens a packet socket on each side of the wire and passes both over standard input."""

import socket

ETH_P_ALL = 3
SOL_PACKET = 263
PACKET_VNET_HDR = 15
SO_SNDBUFFORCE = 32
SO_RCVBUFFORCE = 33
BUFFER = 64 << 20


def open_side(interface):
    side = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    # With this header, offloaded frames of 64 KiB cross whole.
    side.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    for forced, capped in (SO_SNDBUFFORCE, socket.SO_SNDBUF), (SO_RCVBUFFORCE, socket.SO_RCVBUF):
        try:
            side.setsockopt(socket.SOL_SOCKET, forced, BUFFER)
        except PermissionError:
            side.setsockopt(socket.SOL_SOCKET, capped, BUFFER)
    side.bind((interface, ETH_P_ALL))
    return side


sides = [open_side("to-host"), open_side("to-far")]
socket.send_fds(socket.socket(fileno=0), [b"."], [side.fileno() for side in sides])
