"""Checks of the arguments that the resource planner is given."""

import operator
from collections.abc import Collection

from truetune.core.errors import InputError, suggest

_SCALAR_BYTES = (1, 2, 4, 8, 16)


def whole(name: str, value: int, least: int, most: int | None = None) -> int:
    """Return `value` as a Python int, so that a narrow NumPy integer cannot overflow later."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or (most is not None and number > most):
        span = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")
    return number


def scalar_bytes(name: str, value: int) -> int:
    """Return the size of a scalar type. Other sizes would leave the alignment unknown."""
    if value not in _SCALAR_BYTES:
        raise InputError(f"{name} must be the size of one element in bytes (1, 2, 4, 8 or 16), not {value!r}.")
    return whole(name, value, 1)


def choice(name: str, value: str, known: Collection[str]) -> str:
    """Return `value` if it is one of `known`."""
    if not isinstance(value, str) or value not in known:
        raise InputError(f"{value!r} is not a {name}. {suggest(str(value), known)}")
    return value
