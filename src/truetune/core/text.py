"""Bytes of a user's file as text."""

import codecs
import json


def decoded(data: bytes, errors: str = "strict", whole: bool = True) -> str:
    """Return UTF-8, UTF-16 or UTF-32 as text, with no byte-order mark. Unless `whole`, drop a torn last character.

    >>> decoded("µs".encode("utf-16")), decoded("1 µ".encode("utf-8-sig")[:-1], whole=False)
    ('µs', '1 ')
    """
    return codecs.getincrementaldecoder(json.detect_encoding(data))(errors).decode(data, whole)
