#!/usr/bin/env python3
"""Checked traffic that goes on in the background, directed like peer.py.

Servers echo. Each client sends its own stretch of a pattern, and requires the very same
bytes back, then an orderly end.
"""

import asyncio
import random
import sys

PERIOD = 1_000_003
PATTERN = random.Random(1).randbytes(PERIOD) * 2
LARGEST_WRITE = 1 << 16
PATIENCE = 40


class Load:
    def __init__(self):
        self.random = random.Random(2)
        self.stopping = False
        self.servers = []
        self.clients = []
        self.faults = []
        self.served_bytes = 0
        self.echoed_bytes = 0

    async def _echo(self, reader, writer):
        try:
            while data := await reader.read(LARGEST_WRITE):
                self.served_bytes += len(data)
                writer.write(data)
                await writer.drain()
        except OSError as error:
            self.faults.append(f"serving {writer.get_extra_info('peername')}: {error!r}")
        writer.close()

    async def _converse(self, reader, writer, window, enough):
        """Keeps up to `window` bytes on their way, until `enough(sent)`."""
        start = self.random.randrange(PERIOD)
        sent = received = 0
        ended = False
        try:
            while True:
                while not ended and sent - received < window:
                    offset = (start + sent) % PERIOD
                    length = self.random.randint(1, min(window, LARGEST_WRITE))
                    writer.write(PATTERN[offset : offset + length])
                    sent += length
                    if ended := enough(sent):
                        writer.write_eof()
                data = await asyncio.wait_for(reader.read(LARGEST_WRITE), PATIENCE)
                if not data:
                    break
                offset = (start + received) % PERIOD
                if data != PATTERN[offset : offset + len(data)]:
                    raise ValueError("wrong bytes")
                received += len(data)
                self.echoed_bytes += len(data)
            if not ended or received != sent:
                raise ValueError("the stream ended at the wrong place")
        except (OSError, ValueError, asyncio.TimeoutError) as error:
            ends = [writer.get_extra_info(end) for end in ("sockname", "peername")]
            self.faults.append(f"{ends}: {error!r} with {received} of {sent} bytes back")
        writer.close()

    async def _churn(self, address, port):
        while not self.faults:
            try:
                stream = await asyncio.wait_for(asyncio.open_connection(address, port), PATIENCE)
            except (OSError, asyncio.TimeoutError) as error:
                self.faults.append(f"connecting to {address} {port}: {error!r}")
                return
            await self._converse(*stream, 8192, lambda sent: sent > 4096)
            if self.stopping:
                return
            await asyncio.sleep(0.005)

    async def serve(self, address, port):
        self.servers.append(await asyncio.start_server(self._echo, address, port, backlog=4096))

    async def hold(self, address, port, count, window):
        """Opens connections that stay busy until `stop`."""
        for _ in range(int(count)):
            stream = await asyncio.open_connection(address, port)
            talk = self._converse(*stream, int(window), lambda _: self.stopping)
            self.clients.append(asyncio.create_task(talk))

    async def churn(self, address, port):
        """Opens short connections, four at a time, until `stop`."""
        self.clients += [asyncio.create_task(self._churn(address, port)) for _ in range(4)]

    async def served(self):
        return self.served_bytes

    async def echoed(self):
        return self.echoed_bytes

    async def stop(self):
        """Lets the clients finish, and answers with any faults so far."""
        self.stopping = True
        await asyncio.gather(*self.clients)
        return f"{len(self.faults)} faults: {self.faults[:5]}" if self.faults else None


async def main():
    load = Load()
    print("ready", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        step, *arguments = line.split()
        answer = await getattr(load, step)(*arguments)
        print("ok" if answer is None else answer, flush=True)


asyncio.run(main())
