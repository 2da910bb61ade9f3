#!/usr/bin/env python3
"""Sites that share an address, and clients that send one byte at a time.

web.py serve ADDRESS       HTTP and HTTPS. Each name that reaches it is added to ./visits.
web.py http PEER HOST...   A request for each HOST, on one connection.
web.py cut PEER HOST       A request that ends with its host, in the middle of that line.
web.py tls PEER NAME       A handshake, with each hello cut into small records.
web.py quic PEER PORT      A datagram like a client's first, to an echo.

A client prints a word for each exchange: the answer, or "refused".
"""

import contextlib
import http.client
import http.server
import socket
import ssl
import subprocess
import sys
import threading
import time

HANDSHAKE = 22
RECORD_SIZE = 7


def note(name):
    with open("visits", "a") as visits:
        print(name, file=visits)


class Site(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        note(self.headers["Host"])
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = f"{self.headers['Host']}\n".encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    do_POST = do_GET

    def log_message(self, *_):
        pass


def serve(address):
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=lab -keyout site.key -out site.pem"
    subprocess.run(["openssl", *request.split()], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("site.pem", "site.key")
    context.sni_callback = lambda _socket, name, _context: note(name)
    # No client offers a key on this curve at first, so each must send a second hello.
    context.set_ecdh_curve("secp384r1")

    def attend(stream, client, secure):
        with stream, contextlib.suppress(OSError):
            Site(context.wrap_socket(stream, server_side=True) if secure else stream, client, None)

    def accept(listener, secure):
        while True:
            threading.Thread(target=attend, args=[*listener.accept(), secure]).start()

    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in (80, 443):
        listener = socket.create_server((address, port), family=family)
        threading.Thread(target=accept, args=[listener, port == 443]).start()
    open("visits", "a").close()
    print("ready", flush=True)


def trickle(stream, data):
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in data:
        stream.sendall(bytes([byte]))
        time.sleep(0.0001)


def ask(peer, *hosts):
    stream = socket.create_connection((peer, 80))
    body = "GET / HTTP/1.1\r\nHost: in.the.body\r\n\r\n"
    for host in hosts:
        head = f"POST / HTTP/1.1\r\nContent-Length: {len(body)}\r\nHost: {host}\r\n\r\n"
        trickle(stream, (head + body).encode())
        response = http.client.HTTPResponse(stream)
        response.begin()
        print(response.read().decode(), end="")


def ask_and_end(peer, host):
    stream = socket.create_connection((peer, 80))
    trickle(stream, f"GET / HTTP/1.1\r\nHost: {host}".encode())
    stream.shutdown(socket.SHUT_WR)
    print(stream.recv(8).decode() or "refused")


def recut(records):
    """The same handshake in more records."""
    while records:
        end = 5 + int.from_bytes(records[3:5], "big")
        head, body, records = records[:3], records[5:end], records[end:]
        step = RECORD_SIZE if head[0] == HANDSHAKE else len(body)
        for start in range(0, len(body), step):
            piece = body[start : start + step]
            yield head + len(piece).to_bytes(2, "big") + piece


def shake_hands(peer, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    session = context.wrap_bio(incoming, outgoing, server_hostname=name)
    stream = socket.create_connection((peer, 443))
    while True:
        try:
            session.do_handshake()
            return print(session.version())
        except ssl.SSLWantReadError:
            trickle(stream, b"".join(recut(outgoing.read())))
            incoming.write(stream.recv(65536) or sys.exit("the server closed the connection"))


def probe(peer, port):
    family, kind, _, _, address = socket.getaddrinfo(peer, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as datagrams:
        datagrams.connect(address)
        datagrams.send(b"\xc0\0\0\0\1\x08".ljust(1200, b"\0"))
        print(len(datagrams.recv(2000)))


def main():
    roles = {"serve": serve, "http": ask, "cut": ask_and_end, "tls": shake_hands, "quic": probe}
    try:
        roles[sys.argv[1]](*sys.argv[2:])
    except ConnectionError:
        print("refused")


main()
