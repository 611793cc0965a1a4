"""Plain data as the text that keys are hashed from."""

from typing import Any, Protocol, runtime_checkable

from truetune.core.arguments import Tolerance


@runtime_checkable
class Spells(Protocol):
    def spelled(self) -> str: ...


def spelled(value: Any) -> str:
    """Return plain data as a Python literal. An object of ours must spell itself.

    >>> spelled([("a", None), {"n": (1,)}])
    "[('a', None), {'n': (1,)}]"
    """
    if value is None or type(value) in (str, int, float, bool):
        return repr(value)
    if type(value) is tuple:
        return f"({', '.join(map(spelled, value))}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{', '.join(map(spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{spelled(name)}: {spelled(each)}" for name, each in value.items()) + "}"
    if isinstance(value, Spells):
        return value.spelled()
    if isinstance(value, str):  # a member of an enumeration
        return str.__repr__(value)
    assert not type(value).__module__.startswith("truetune."), f"{type(value)} has no spelling for keys"
    return repr(value)  # a user's value, such as a NumPy number


def tolerance_key(tolerance: Tolerance | None) -> tuple[str] | None:
    return None if tolerance is None else (f"Tolerance(rtol={tolerance.rtol!r}, atol={tolerance.atol!r})",)
