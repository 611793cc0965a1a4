"""The values that a parameter may take, checked and made plain."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import islice
from typing import Any

from truetune.core.errors import InputError

MAX_LISTED = 1_000_000
MAX_RANGE = 2**62


def plain(value: Any, name: str) -> Any:
    """Return one value of the parameter `name` as Python's own int, float, bool, str, tuple or None."""
    if value is None or isinstance(value, tuple):
        return value and tuple(plain(each, name) for each in value)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.floating):
        value = float(str(value))  # float32(0.1) stays 0.1
    elif numpy and isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"the parameter {name} has the value {value}. Use finite numbers.")
    if isinstance(value, str):
        return str.__str__(value)
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise InputError(
        f"the parameter {name} has the value {value!r}, a {type(value).__name__}. "
        "Use integers, floats, booleans, strings, None, or tuples of those."
    )


def checked_values(name: Any, values: Any) -> Sequence[Any]:
    """Return a parameter's values as a tuple, or as the `range` given, which is never written out."""
    if not isinstance(name, str) or not name:
        raise InputError(f"a parameter's name must be a string that is not empty, not {name!r}.")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise InputError(f"the parameter {name} needs a list of values, not {values!r}. Write [{values!r}] for one.")
    found = values if isinstance(values, range) else _listed(name, values)
    if not found:
        raise InputError(f"the parameter {name} has no values. Give it at least one.")
    if found[MAX_RANGE:]:
        raise InputError(f"the parameter {name} has more than 2**62 values. Give its range a larger step.")
    return found


def _listed(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    found = [plain(value, name) for value in islice(values, MAX_LISTED + 1)]
    if len(found) > MAX_LISTED:
        raise InputError(f"the parameter {name} lists more than {MAX_LISTED:,} values. Use a range.")
    if isinstance(values, Set) and not isinstance(values, type({}.keys())):
        found.sort(
            key=lambda value: (0, value) if isinstance(value, int | float) else (1, str(value))
        )  # a set's order differs between runs
    if len(set(found)) < len(found):
        repeated = Counter(found).most_common(1)[0][0]
        spellings = " and ".join([repr(value) for value in found if value == repeated][:2])
        raise InputError(f"the parameter {name} repeats a value ({spellings}). List each value once.")
    return tuple(found)


def index_of(value: Any, values: Sequence[Any]) -> int | None:
    """Return where `value` stands among `values`, or None. Never walks a range.

    >>> index_of(8.0, range(0, 10**18, 4)), index_of("8", range(10**18))
    (2, None)
    """
    try:
        if isinstance(values, range):
            return values.index(int(value)) if int(value) == value else None
        return values.index(value)
    except (ValueError, TypeError, OverflowError):
        return None
