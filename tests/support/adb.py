"""A stand-in for adb, written from its manual. The phone is the folder $PHONE, and has only mksh and Toybox.

As on Android, a command's words are joined without quoting, it runs in a session of its own, and it gets SIGHUP when
the client goes away. A forward outlives the client that made it, and accepts a connection even if nothing listens.
"""

import os
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

PHONE = Path(os.environ["PHONE"])
SERIAL = "emulator-5554"


def shell(words):
    alive, ours = os.pipe()
    if not (child := os.fork()):
        os.setsid()
        os.chdir("/")
        tools = PHONE / "system/bin"
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        environment = {"PATH": str(tools), "HOME": "/", "TMPDIR": str(PHONE / "data/local/tmp")}
        os.execve(tools / "sh", ["sh", "-c", " ".join(words)], environment)
    if not os.fork():
        os.setsid()
        os.close(ours)
        os.closerange(0, 3)
        if not os.read(alive, 1):
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGHUP)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.write(ours, b"!")
    sys.exit(status if status >= 0 else 128 - status)


def forward(here, there):
    """It lasts for as long as its file does."""
    listener = socket.create_server(("127.0.0.1", here))
    (record := PHONE / f"forward-{here}").touch()
    if os.fork():
        return
    os.setsid()
    os.closerange(0, 3)
    peers = {}
    while record.exists():
        for ready in select.select([listener, *peers], [], [], 0.05)[0]:
            with suppress(OSError, KeyError):
                if ready is listener:
                    client = listener.accept()[0]
                    try:
                        server = socket.create_connection(("127.0.0.1", there))
                        peers |= {client: server, server: client}
                    except OSError:
                        client.close()
                elif data := _received(ready):
                    peers[ready].sendall(data)
                else:
                    for end in (peers[ready], ready):
                        del peers[end]
                        end.close()


def _received(connection):
    with suppress(OSError):
        return connection.recv(2**16)
    return b""


def port(word):
    return int(word.removeprefix("tcp:"))


arguments = sys.argv[1:]
if arguments[0] == "-s":
    if arguments[1] != SERIAL:
        sys.exit(f"adb: device '{arguments[1]}' not found")
    arguments = arguments[2:]
match arguments:
    case ["shell", "-T", *words]:
        shell(words)
    case ["forward", "--no-rebind", here, there]:
        forward(port(here), port(there))
    case ["forward", "--remove", here]:
        (PHONE / f"forward-{port(here)}").unlink()
    case _:
        sys.exit(f"adb: unknown command {arguments}")
