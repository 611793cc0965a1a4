"""Naming the arrays that a Python function, or its reference, returns."""

from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

from truetune.core.errors import InputError

MAX_RETURNED, MAX_DEPTH = 10_000, 100  # values, with the containers that hold them


def named_returns(returned: Any, inputs: Collection[str] = ()) -> dict[str, Any]:
    """Return each value under a name that none of `inputs` has. A container subclass's own methods are never called.

    >>> named_returns(1), named_returns((1, None, [2])), named_returns({"y": 1, "x": 2}, inputs=["x"])
    ({'output': 1}, {'output[0]': 1, 'output[2][0]': 2}, {'y': 1, 'x (returned)': 2})
    """
    leaves = _leaves(returned, "", count(), depth=0)
    return {f"{name} (returned)" if name in inputs else name: value for name, value in leaves}


class TooManyReturned(InputError):
    """A fault of the job if its reference raises it, and of the config if the function does."""


def _leaves(value: Any, name: str, counter: Iterator[int], depth: int) -> Iterator[tuple[str, Any]]:
    if next(counter) > MAX_RETURNED or depth > MAX_DEPTH:
        raise TooManyReturned(
            f"more than {MAX_RETURNED:,} values are returned, or they are nested over {MAX_DEPTH} deep. "
            "Return them in fewer arrays."
        )
    if isinstance(value, dict):
        for key, each in dict.items(value):
            yield from _leaves(each, f"{name}[{key}]" if name else str(key), counter, depth + 1)
    elif isinstance(value, tuple | list):
        for index, each in enumerate(tuple.__iter__(value) if isinstance(value, tuple) else list.__iter__(value)):
            yield from _leaves(each, f"{name or 'output'}[{index}]", counter, depth + 1)
    elif value is not None:
        yield name or "output", value
