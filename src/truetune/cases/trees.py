"""Arguments that hold arrays: tuples, lists, dictionaries, dataclasses, modules and the user's own objects."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from truetune.cases.arrays import LIBRARIES, is_array, library_of, why_unreadable
from truetune.core.arguments import Marked
from truetune.core.errors import InputError
from truetune.core.users_code import is_users_class

_DEEPEST = 100
_MODULE_TABLES = "_parameters", "_buffers", "_modules"  # whose entries read as attributes of a torch module


class Found(NamedTuple):
    """An array within an argument, or the marker around one."""

    value: Any
    is_weight: bool  # it belongs to a module
    argument: str = ""  # the name of the argument that holds it


@dataclass(frozen=True, eq=False)
class Leaf:
    """Stands in a `Tree` for the array of this name."""

    name: str
    is_parameter: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Tree:
    """An argument without its arrays. Each call gets a new copy, so that none finds what an earlier one left there."""

    skeleton: Any
    leaves: tuple[Leaf, ...]

    def __repr__(self) -> str:
        return f"a tree of {', '.join(leaf.name for leaf in self.leaves)}"

    @staticmethod
    def of(name: str, value: Any, arrays: Mapping[str, Any]) -> "Tree":
        leaves = tuple(Leaf(each, _is_parameter(array)) for each, array in arrays.items())
        return Tree(substituted(name, value, dict(zip(map(id, arrays.values()), leaves, strict=True))), leaves)

    def filled(self, name: str, array: Callable[[Leaf], Any]) -> Any:
        """Return a copy of the argument, with `array(leaf)` in the place of each leaf."""
        return substituted(name, self.skeleton, {id(leaf): array(leaf) for leaf in self.leaves})


def with_nested(given: Mapping[str, Any]) -> dict[str, Found]:
    """Return the arguments by name, and the arrays within them by their paths."""
    found = {name: Found(value, is_weight=False) for name, value in given.items()}
    for name, value in given.items():
        found |= arrays_in(name, value)
    return found


def arrays_in(name: str, value: Any) -> dict[str, Found]:
    """Return the plain arrays within a container, each named by the first path that leads to it.

    >>> x = np.zeros(2)
    >>> list(arrays_in("state", {"m": [x, 1.0, x], "v": SimpleNamespace(scale=np.ones(1))}))
    ["state['m'][0]", "state['v'].scale"]
    """
    reached = _reached(name, value, False, {}, 0)
    return {path: Found(each, is_weight, name) for path, each, is_weight in reached if path != name and _is_leaf(each)}


def substituted(name: str, value: Any, replacements: Mapping[int, Any]) -> Any:
    """Return a deep copy, with other objects in the places of those whose `id` is given."""
    kept = {id(each): each for _, each, _ in _reached(name, value, False, {}, 0) if isinstance(each, ModuleType)}
    try:
        return copy.deepcopy(value, kept | dict(replacements))
    except Exception as error:
        raise InputError(
            f"the argument {name} holds arrays, but cannot be copied: {error}. Pass its arrays by themselves."
        ) from None


def _reached(
    path: str, value: Any, is_weight: bool, seen: dict[int, Any], depth: int
) -> Iterator[tuple[str, Any, bool]]:
    """Yield a value and all that it holds, each once: its path, itself, and whether a torch module holds it."""
    if value is None or isinstance(value, str | int | float) or id(value) in seen:
        return
    if depth > _DEEPEST:
        raise InputError(f"an argument is nested over {_DEEPEST} levels deep, at {path[:60]}... Flatten it.")
    seen[id(value)] = value
    yield path, value, is_weight
    for step, each in _members(value):
        yield from _reached(path + step, each, is_weight or _is_module(value), seen, depth + 1)


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if is_array(value) or isinstance(value, Marked | Leaf | type | FunctionType | ModuleType):
        return
    if isinstance(value, dict):
        yield from (
            (f"[{key!r}]" if isinstance(key, str | int | tuple) else f"[key {index}]", each)
            for index, (key, each) in enumerate(value.items())
        )
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((f".{field}", each) for field, each in zip(value._fields, value, strict=True))
    elif isinstance(value, tuple | list):
        yield from ((f"[{index}]", each) for index, each in enumerate(value))
    elif dataclasses.is_dataclass(value) and not _is_module(value):
        yield from ((f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value))
    elif _is_module(value) or isinstance(value, SimpleNamespace) or is_users_class(type(value)):
        attributes = dict(getattr(value, "__dict__", {}))
        tables = [attributes.pop(each, {}) for each in _MODULE_TABLES] if _is_module(value) else []
        yield from ((f".{key}", each) for table in (*tables, attributes) for key, each in table.items())


def _is_leaf(value: Any) -> bool:
    """Return whether a value is a plain array. Others, such as sparse ones or subclasses, stay in the tree."""
    if isinstance(value, Marked):
        return True
    if not is_array(value) or (library := library_of(value)) not in LIBRARIES:
        return False
    if library == "numpy":
        return type(value) is np.ndarray and value.dtype.kind not in "OSUMm"
    if library == "torch":
        torch = sys.modules["torch"]
        return type(value) in (torch.Tensor, torch.nn.Parameter) and not why_unreadable(value)
    return True


def _is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _is_parameter(value: Any) -> bool:
    array = value.array if isinstance(value, Marked) else value
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].nn.Parameter)
