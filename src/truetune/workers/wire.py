"""Messages between a parent and its worker: a pickle, and then its arrays, which travel apart to avoid a copy."""

import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

Message = Sequence[bytes | memoryview]

_SIZE = struct.Struct("Q")


def send(channel: socket.socket, message: Message) -> None:
    channel.sendall(b"".join(map(_SIZE.pack, [len(message), *map(len, message)])))
    for part in filter(len, message):
        channel.sendall(part)


def receive(channel: socket.socket) -> Any:
    """Return the next message's value. Raises EOFError if the other side is gone."""
    (count,) = _SIZE.unpack(_read(channel, _SIZE.size))
    pickled, *arrays = [_read(channel, size) for (size,) in _SIZE.iter_unpack(_read(channel, count * _SIZE.size))]
    return pickle.loads(pickled, buffers=arrays)


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = channel.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data
