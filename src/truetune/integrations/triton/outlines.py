"""Two ways to describe a call, which decide whether a config that passed on an earlier call needs another check.

Its outline has its exact shapes, types and scalars. Its kind is coarser: it has only what may make a config wrong, such
as whether a block divides a size.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter
from triton.language import constexpr

from truetune.core.errors import InputError
from truetune.core.users_code import is_device_function
from truetune.integrations.triton.keys import FLAGS, OWN_ENTRY

# An entry for each argument, the names of those that came by keyword, and how many distinct addresses the tensors have.
Outline = tuple[tuple[Any, ...], tuple[str, ...], int]

_TENSORS = frozenset([Tensor, Parameter])
_WIDEST_BLOCK = 1 << 13  # a larger power of two that divides a number makes no further kind


def outline_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outline:
    """This runs on every launch, so it must be quick."""
    entries, addresses = [], set()
    for value in (*args, *kwargs.values()):
        if (kind := type(value)) in OWN_ENTRY:
            entries.append(value)
        elif kind is bool:
            entries.append(FLAGS[value])
        elif kind in _TENSORS:
            try:
                entries.append((value.shape, value.dtype))
                addresses.add(value.data_ptr())
            except RuntimeError:
                _refuse_unreadable(args, kwargs)
                raise
        else:
            entries.append(None if kind is FunctionType else _entry(value))
    return tuple(entries), tuple(kwargs), len(addresses)


def _refuse_unreadable(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    from truetune.cases.arrays import why_unreadable

    for place, value in (*enumerate(args, 1), *kwargs.items()):
        if reason := why_unreadable(value):
            raise InputError(f"the kernel's argument {place} is {reason}.") from None


def _entry(value: Any) -> Any:
    """Return what stands for a value in an outline. It keeps no tensor alive. A grid function gives None."""
    if isinstance(value, float):
        return float, value
    if isinstance(value, tuple | list):
        return tuple([each if type(each) in OWN_ENTRY else _entry(each) for each in value])
    if isinstance(value, bool):
        return FLAGS[value]
    if hasattr(value, "block_shape"):
        return tuple(value.shape), tuple(value.strides), _entry(value.base)
    if hasattr(value, "data_ptr"):
        return tuple(getattr(value, "shape", ())), getattr(value, "dtype", None)
    if callable(value) and not isinstance(value, constexpr | type):
        return str(id(value)) if is_device_function(value) else None
    return int(value) if hasattr(value, "__index__") and not isinstance(value, constexpr) else repr(value)


class Signature(NamedTuple):
    """A kernel's arguments in order, and those of them for which each value compiles another kernel."""

    names: Sequence[str]
    constants: frozenset[str]

    def parts(self, outline: Outline) -> list[tuple[str, Any]]:
        """Return each entry of an outline with its name."""
        entries, keywords, tensors = outline
        count = len(entries) - len(keywords)
        names = [*self.names[:count], *map(str, range(len(self.names), count)), *keywords]
        return [*zip(names, entries, strict=True), ("distinct tensors", str(tensors))]


class ValueTraits:
    """Tells apart the values that one config may treat differently. A call's kind is the traits of its arguments.

    >>> traits = ValueTraits([256])
    >>> set(traits.of("n", 320)) == set(traits.of("n", 448)) != set(traits.of("n", 512))
    True
    """

    def __init__(self, config_values: Iterable[Any]) -> None:
        self._blocks = {each for each in config_values if type(each) is int and each > 1}
        self._odd_parts = {1, *(each // (each & -each) for each in self._blocks)}
        self._multiple = _WIDEST_BLOCK * math.prod(self._odd_parts)

    def of(self, place: Any, entry: Any) -> Iterator[tuple[Any, ...]]:
        """Yield an entry's traits: a float's sign; a whole number's rough size, and the blocks that divide it."""
        if type(entry) is int:
            yield place, "size", entry > 0, *[((entry - 1) // odd).bit_length() for odd in self._odd_parts]
            yield place, "multiple", math.gcd(entry, self._multiple), sum(entry > block for block in self._blocks)
        elif not isinstance(entry, tuple):
            yield place, entry
        elif entry and entry[0] is float:
            yield place, "sign", entry[1] > 0, entry[1] < 0
        else:
            yield place, "items", len(entry)
            for index, each in enumerate(entry):
                yield from self.of((place, index), each)
