"""The values that a parameter may take, checked and made plain."""

import math
import reprlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import count, islice
from typing import Any

from truetune.core.errors import InputError

MAX_LISTED = 1_000_000  # values of one parameter, or configs of a list
MAX_LISTED_VALUES = 10_000_000  # of all the parameters, or all the configs, together
MAX_RANGE = 2**62
MAX_TUPLE_ITEMS, MAX_TUPLE_DEPTH = 10_000, 32
MAX_INTEGER_BITS = 8192  # Python refuses to print one of nearly twice that


def plain(value: Any, name: str) -> Any:
    """Return one value of the parameter `name` as Python's own int, float, bool, str, tuple or None."""
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise InputError(f"the parameter {name} has a value of more than {MAX_INTEGER_BITS:,} bits. Use a smaller one.")
    if value is None or type(value) is int:
        return value
    if isinstance(value, tuple):
        return _plain_tuple(value, name, count(1), depth=1)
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
        f"the parameter {name} has the value {reprlib.repr(value)}, a {type(value).__name__}. "
        "Use integers, floats, booleans, strings, None, or tuples of those."
    )


def _plain_tuple(value: tuple[Any, ...], name: str, counter: Iterator[int], depth: int) -> tuple[Any, ...]:
    """`counter` numbers the items of the outermost tuple, those of the tuples within it included."""
    items = []
    for item in value:
        if depth > MAX_TUPLE_DEPTH or next(counter) > MAX_TUPLE_ITEMS:
            raise InputError(
                f"the parameter {name} has a tuple of more than {MAX_TUPLE_ITEMS:,} items, or nested more than "
                f"{MAX_TUPLE_DEPTH} deep. Give it a name, and use that as the value."
            )
        items.append(_plain_tuple(item, name, counter, depth + 1) if isinstance(item, tuple) else plain(item, name))
    return tuple(items)


def require_few_values(lists: Iterable[Sequence[Any]]) -> None:
    if sum(len(each) for each in lists if not isinstance(each, range)) > MAX_LISTED_VALUES:
        raise InputError(f"the parameters list more than {MAX_LISTED_VALUES:,} values in all. Use ranges, or fewer.")


def checked_values(name: Any, values: Any) -> Sequence[Any]:
    """Return a parameter's values as a tuple, or as the `range` given, which is never written out."""
    if not isinstance(name, str) or not name:
        raise InputError(f"a parameter's name must be a string that is not empty, not {name!r}.")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        shown = reprlib.repr(values)
        raise InputError(f"the parameter {name} needs a list of values, not {shown}. Write [{shown}] for one.")
    found = values if isinstance(values, range) else _listed(name, values)
    if not found:
        raise InputError(f"the parameter {name} has no values. Give it at least one.")
    if found[MAX_RANGE:]:
        raise InputError(f"the parameter {name} has more than 2**62 values. Give its range a larger step.")
    return found


def _listed(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    given = list(islice(values, MAX_LISTED + 1))
    if len(given) > MAX_LISTED:
        raise InputError(f"the parameter {name} lists more than {MAX_LISTED:,} values. Use a range.")
    found = [plain(value, name) for value in given]
    if isinstance(values, Set) and not isinstance(values, type({}.keys())):  # a set's order differs between runs
        found.sort(key=lambda value: (0, value) if isinstance(value, int | float) else (1, str(value)))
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
