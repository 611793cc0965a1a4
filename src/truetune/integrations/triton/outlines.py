"""A call's outline: its shapes and scalars. A check holds for the calls that share one."""

from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from torch import Tensor
from triton.language import constexpr

from truetune.backends.triton.sources import is_device_function
from truetune.integrations.triton.keys import SIMPLE

_WIDEST_BLOCK = 1 << 13


def outline_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """This runs on every launch of a stored pick, so it does little."""
    names = sorted(kwargs)
    return _outline((*args, *map(kwargs.__getitem__, names))), *names


def _outline(value: Any) -> Any:
    """Return a tensor's shape, another value's text, or those of each item of a tuple. A grid function has none."""
    if isinstance(value, tuple):
        return tuple([e if (kind := type(e)) in SIMPLE else e.shape if kind is Tensor else _outline(e) for e in value])
    if type(value) is FunctionType:
        return None
    if hasattr(value, "data_ptr") or hasattr(value, "block_shape"):
        return tuple(getattr(value, "shape", ()))
    if callable(value) and not isinstance(value, constexpr):
        return str(id(value)) if is_device_function(value) else None
    return repr(value)


def traits_of(outline: Any, place: tuple[int, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Yield, for each whole number in an outline, its magnitude and each power of two that does not divide it."""
    if isinstance(outline, tuple):
        for index, each in enumerate(outline):
            yield from traits_of(each, (*place, index))
    elif isinstance(outline, int):
        yield place, "digits", outline.bit_length() // 2
        yield from ((place, 1 << bits) for bits in range(_WIDEST_BLOCK.bit_length()) if outline % (1 << bits))
