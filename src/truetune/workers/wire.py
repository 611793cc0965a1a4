"""Messages between a parent and its worker."""

import pickle
import socket
import struct
from typing import Any

_SIZE = struct.Struct("Q")


def send(channel: socket.socket, payload: bytes) -> None:
    channel.sendall(_SIZE.pack(len(payload)))
    channel.sendall(payload)


def receive(channel: socket.socket) -> Any:
    """Return the next message. Raises EOFError if the other side is gone."""
    (size,) = _SIZE.unpack(_read(channel, _SIZE.size))
    return pickle.loads(_read(channel, size))


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = channel.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data
