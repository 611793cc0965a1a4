"""Comparing a program's output with the default's."""

import re
from itertools import zip_longest

import numpy as np

from truetune.core.arguments import Tolerance
from truetune.core.memory import Limit
from truetune.verify.limits import error_shares

# A number, with any unit after it. Digits inside a word, such as a name or a checksum, are no number.
_NUMBER = re.compile(rb"(?<!\w)([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?![A-Za-z_]*\d)")
_SHOWN = 60


def difference(actual: bytes, expected: bytes, tolerance: Tolerance | None) -> str | None:
    """Return the first difference that matters, or None. With a tolerance, the numbers in the text may differ a little.

    >>> difference(b"sum 1.0001", b"sum 1.0", Tolerance(1e-3)) is None
    True
    >>> difference(b"a\\nb", b"a\\nc", None)
    "line 2 of its output is 'b', where the default's is 'c'."
    """
    if actual == expected:
        return None
    tolerance = None if b"\0" in expected else tolerance  # in a binary file, a byte may only look like a digit
    for number, (ours, theirs) in enumerate(zip_longest(actual.split(b"\n"), expected.split(b"\n")), 1):
        if ours != theirs and not (tolerance and ours and theirs and _is_close(ours, theirs, tolerance)):
            return f"line {number} of its output is {_shown(ours)}, where the default's is {_shown(theirs)}."
    return None


def with_other_digits(output: bytes) -> bytes:
    """Return an output that any comparison should refuse."""
    changed = output.translate(bytes.maketrans(b"0123456789", b"5678901234"))
    return changed if changed != output else b"?" * len(output)


def _is_close(actual: bytes, expected: bytes, tolerance: Tolerance) -> bool:
    ours, theirs = _NUMBER.split(actual), _NUMBER.split(expected)
    if [text.split() for text in ours[::2]] != [text.split() for text in theirs[::2]]:
        return False
    pairs = [(float(a), float(b)) for a, b in zip(ours[1::2], theirs[1::2], strict=True) if a != b]
    got, want = np.array(pairs).reshape(-1, 2).T
    return bool(
        np.isfinite(want).all() and (error_shares(got, want, Limit(tolerance.rtol, tolerance.atol or 0.0)) <= 1).all()
    )


def _shown(line: bytes | None) -> str:
    if line is None:
        return "missing"
    return repr(line[:_SHOWN].decode(errors="replace") + ("..." if len(line) > _SHOWN else ""))
