"""Text from outside: a user's file, or what a program printed."""

import codecs
import json
import re

# A terminal obeys these: a sequence that sets colours or moves the cursor, one that sets a title or the clipboard,
# and any other control character but a tab or a new line.
_SEQUENCES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b\n]*(?:\a|\x1b\\)")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def decoded(data: bytes, errors: str = "strict", whole: bool = True) -> str:
    """Return UTF-8, UTF-16 or UTF-32 as text, with no byte-order mark. Unless `whole`, drop a torn last character.

    >>> decoded("µs".encode("utf-16")), decoded("1 µ".encode("utf-8-sig")[:-1], whole=False)
    ('µs', '1 ')
    """
    return codecs.getincrementaldecoder(json.detect_encoding(data))(errors).decode(data, whole)


def printable(text: str) -> str:
    r"""Return text that a terminal can only show. Escape sequences are dropped, and other control characters spelt out.

    >>> print(printable("\x1b[31merror\x1b[0m\a"))
    error\x07
    """
    lines = _SEQUENCES.sub("", text).replace("\r\n", "\n")
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", lines)


def printed_text(data: bytes) -> str:
    """Return what a program printed. A progress bar's carriage returns start new lines."""
    return printable(re.sub(r"\r\n?", "\n", data.decode(errors="replace")))
