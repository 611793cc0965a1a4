"""Content hashes: what decides whether stored work still answers a question.

The encoding of plain data never changes. Exported picks name their kernel by such a hash, which cannot be migrated.
"""

import hashlib
from collections.abc import Callable, Sequence
from types import CodeType, EllipsisType, MappingProxyType, NoneType
from typing import Any

from truetune.core.config import Config
from truetune.keys.arrays import contents_of
from truetune.keys.reach import Reach
from truetune.keys.records import fields_of

_LITERALS = frozenset({NoneType, bool, int, float, complex, str, range})


def digest(*parts: Any) -> str:
    """Return a hash that is the same in every process.

    Plain data and arrays count by value, and our own records by their fields. A tuple and a list count alike, and the
    order of a dictionary matters. Anything else, such as a user's function, counts by all that it can reach.

    >>> digest(lambda x: x + 1) == digest(lambda x: x + 1) != digest(lambda x: x + 2)
    True
    """
    hasher = hashlib.sha256()
    try:
        _feed(hasher.update, parts)
    except RecursionError:  # a container holds itself
        return Reach(parts).fingerprint
    return hasher.hexdigest()[:32]


def code_of(function: Any) -> Any:
    """Return a function's code alone, to hash one whose variables change from call to call.

    A callable without code gives the name of its class, and None gives None.
    """
    inner = getattr(function, "func", function)
    return getattr(inner, "__code__", None) or (inner and type(inner).__qualname__)


def _feed(update: Callable[[Any], None], items: Sequence[Any]) -> None:
    update(b"(%d" % len(items))
    for item in items:
        kind = type(item)
        if kind in _LITERALS:
            update(f"{item!r};".encode(errors="backslashreplace"))
        elif kind is tuple or kind is list:
            _feed(update, item)
        elif isinstance(item, bytes | bytearray | memoryview):
            update(b"%d:" % len(item))
            update(item)
        else:
            _feed(update, _items(item))


def _items(value: Any) -> Sequence[Any]:
    if type(value) in (dict, Config, MappingProxyType):
        return tuple(value.items())
    if type(value) in (set, frozenset):
        return sorted(repr(each) if type(each) in _LITERALS else digest(each) for each in value)
    if isinstance(value, CodeType):  # it counts by what it does, not by where it stands in its file
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, EllipsisType):
        return ("Ellipsis",)
    return fields_of(value) or contents_of(value) or (Reach(value).fingerprint,)
