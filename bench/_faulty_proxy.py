"""Passes port 9000 of ADDRESS on to S3 on loopback, with the fault that FILE names at the moment.

    _faulty_proxy.py ADDRESS FILE

`503`, `403` and `507` answer so, as a store does that is busy, refusing or full. `cut` drops a
connection once it has sent 64 KiB, and `stall` holds it there. `down` drops it at once.
"""

import asyncio
import contextlib
import sys
from pathlib import Path

_ERRORS = {"503": "SlowDown", "403": "AccessDenied", "507": "InsufficientStorage"}
_PIECE_BYTES = 64 << 10


def _refusal(fault: str, request: bytes) -> bytes:
    # Real stores quote the key's id like this.
    body = f"<Error><Code>{_ERRORS[fault]}</Code><Message>AKIDBALLASTTEST</Message></Error>"
    head = f"HTTP/1.1 {fault} No\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    return (head if request.startswith(b"HEAD") else head + body).encode()


async def _pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 20):
            writer.write(data)
            await writer.drain()


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    switch, sent = Path(sys.argv[2]), 0
    with contextlib.closing(writer), contextlib.suppress(OSError):
        answers, store = await asyncio.open_connection("127.0.0.1", 8333)
        passing = asyncio.create_task(_pass_on(answers, writer))
        with contextlib.closing(store):
            while data := await reader.read(1 << 20):
                fault = switch.read_text()
                sent = len(data) + (0 if b" HTTP/1.1\r\n" in data[:4096] else sent)
                while fault == "stall" and sent > _PIECE_BYTES:
                    await asyncio.sleep(0.05)
                    fault = switch.read_text()
                if fault in _ERRORS:
                    writer.write(_refusal(fault, data))
                if fault in (*_ERRORS, "down") or (fault == "cut" and sent > _PIECE_BYTES):
                    break
                store.write(data)
                await store.drain()
        passing.cancel()


async def _main() -> None:
    await (await asyncio.start_server(_serve, sys.argv[1], 9000)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_main())
