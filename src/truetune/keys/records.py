"""Our own records as plain data, so that renaming a class changes no key."""

import dataclasses
from enum import Enum
from typing import Any


def fields_of(value: Any) -> tuple[Any, ...] | None:
    """Return the fields of a dataclass, named tuple or enum member of ours. Return None for any other value.

    >>> from truetune.core.arguments import Role, Tolerance
    >>> fields_of(Tolerance(0.5)), fields_of(Role.IN)
    ((('rtol', 0.5), ('atol', None)), ('in',))
    """
    if not str(type(value).__module__).startswith("truetune."):
        return None
    if isinstance(value, Enum):
        return (value.value,)
    if dataclasses.is_dataclass(value):
        return tuple((each.name, getattr(value, each.name)) for each in dataclasses.fields(value) if each.compare)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple(zip(value._fields, value, strict=True))
    return None
