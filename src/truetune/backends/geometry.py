"""The extents of a launch's grid and blocks."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from truetune.core.errors import InputError

Shape = int | Sequence[int] | Callable[..., int | Sequence[int]]


def dimensions(given: Any, what: str) -> tuple[int, ...]:
    """Return one to three whole numbers as three."""
    try:
        extents = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        extents = ()
    if not 1 <= len(extents) <= 3:
        raise InputError(f"{what} must be one to three whole numbers, not {given!r}. To divide, use // or math.ceil.")
    return (*extents, 1, 1)[:3]
