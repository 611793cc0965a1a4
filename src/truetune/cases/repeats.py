"""Large inputs that many cases share, such as a layer's weights. They are copied to the host only at first."""

import copy
from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import Any

from truetune.cases.arrays import why_unreadable
from truetune.core.arguments import Array

_LARGE = 1 << 18  # elements


def protected(array: Any) -> Any:
    """Return a copy of an array, in its own library and on its own device."""
    try:
        return copy.deepcopy(array)
    except (TypeError, ValueError, RuntimeError):
        return array.clone() if hasattr(array, "clone") else array


class Repeats:
    """Remembers the last input of each name. Values are compared, as `arguments` may refill one array."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[object, Any, Array]] = {}  # its form, a copy of it, and what was made from it

    def array(self, name: str, value: Any, make: Callable[[], Array]) -> Array:
        """Return what `make` gives, or gave for an equal value."""
        if why_unreadable(value) or prod(getattr(value, "shape", ())) < _LARGE:
            return make()
        form, (old_form, kept, old) = None, self._last.get(name, (None, None, None))
        with suppress(Exception):  # a library may not compare every type, or have no room to
            form = _form(value)
            if old and form == old_form and kept is not None and bool((value == kept).all()):
                return old
        made, kept = make(), None
        with suppress(Exception):
            kept = protected(value) if form and form == old_form else None  # it pays only once a form has recurred
        self._last[name] = form, None if kept is value else kept, made
        return made


def _form(array: Any) -> object:
    strides = array.stride() if hasattr(array, "stride") else getattr(array, "strides", None)
    traits = (str(getattr(array, name, None)) for name in ("dtype", "device", "requires_grad"))
    return type(array), tuple(array.shape), strides, *traits
