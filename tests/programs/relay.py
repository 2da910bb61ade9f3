#!/usr/bin/env python3
"""relay.py PORT ADDRESS PORT: joins one client to a server, with asyncio."""

import asyncio
import sys


async def copy(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.close()


async def main(own, address, port):
    clients = asyncio.Queue()
    await asyncio.start_server(lambda *client: clients.put_nowait(client), "0.0.0.0", own)
    print("ready", flush=True)
    from_client, to_client = await clients.get()
    from_server, to_server = await asyncio.open_connection(address, port)
    await asyncio.gather(copy(from_client, to_server), copy(from_server, to_client))


asyncio.run(main(*sys.argv[1:]))
