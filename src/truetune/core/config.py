"""A point of a space, or of the workload axes."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

Value = int | float | bool | str | tuple["Value", ...] | None


def from_json(value: Any) -> Any:
    """Return a parameter's value as it was before JSON turned its tuples into lists."""
    return tuple(map(from_json, value)) if type(value) is list else value


def as_macro(value: Value) -> str:
    """Return a value as C source.

    >>> as_macro(True), as_macro((8, 16))
    ('1', '8,16')
    """
    if isinstance(value, tuple):
        return ",".join(map(as_macro, value))
    return str(int(value)) if isinstance(value, bool) else str(value)


class Config(dict[str, Any]):
    """A dictionary from names to values that cannot change, so that it can be a key."""

    __slots__ = ()

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a config cannot be changed; copy it with dict(config)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "Config":
        return Config({name: from_json(value) for name, value in values.items()})

    @property
    def key(self) -> str:
        """A text that is equal for equal configs, whatever the order of their names."""
        return json.dumps(self, sort_keys=True)

    @property
    def label(self) -> str:
        """The config as a person reads it.

        >>> Config(TILE=8, MODE="rows").label
        'TILE=8 MODE=rows'
        """
        return " ".join(f"{name}={value}" for name, value in self.items()) or "base"
