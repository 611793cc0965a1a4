"""Naming the arrays that a Python function, or its reference, returns."""

from collections.abc import Collection, Iterator
from typing import Any


def named_returns(returned: Any, inputs: Collection[str] = ()) -> dict[str, Any]:
    """Return each value by a name that none of `inputs` has. A subclass of a container gets no say in what it holds.

    >>> named_returns(1), named_returns((1, None, [2])), named_returns({"y": 1, "x": 2}, inputs=["x"])
    ({'output': 1}, {'output[0]': 1, 'output[2][0]': 2}, {'y': 1, 'x (returned)': 2})
    """
    return {name + " (returned)" * (name in inputs): value for name, value in _leaves(returned, "")}


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, each in dict.items(value):
            yield from _leaves(each, f"{name}[{key}]" if name else str(key))
    elif isinstance(value, tuple | list):
        for index, each in enumerate(tuple.__iter__(value) if isinstance(value, tuple) else list.__iter__(value)):
            yield from _leaves(each, f"{name or 'output'}[{index}]")
    elif value is not None:
        yield name or "output", value
