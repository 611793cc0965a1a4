"""The texts that the store's keys are hashed from.

They are part of the store's format. Each is written out here, so that renaming a class or adding a field cannot make
stored trials stale.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from truetune.core.arguments import Case, Layout, Parameter, Role, Scalar, Tolerance
from truetune.keys.digest import digest

_ROLES = {
    None: "None",
    Role.IN: "<Role.IN: 'in'>",
    Role.OUT: "<Role.OUT: 'out'>",
    Role.IN_OUT: "<Role.IN_OUT: 'in_out'>",
    Role.SCRATCH: "<Role.SCRATCH: 'scratch'>",
    Role.CONSTANT: "<Role.CONSTANT: 'constant'>",
}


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


def _parameter_key(each: Parameter) -> tuple[str]:
    return (f"Parameter(name={each.name!r}, dtype={each.dtype!r}, role={_ROLES[each.role]})",)


def _layout_key(each: Layout) -> tuple[str]:
    element = f"dtype={each.dtype!r}, itemsize={each.itemsize}"
    extent = f"shape={spelled(each.shape)}, strides={spelled(each.strides)}, offset={each.offset}"
    return (f"Layout({element}, {extent}, record={each.record!r})",)


def case_key(case: Case, stand_in: Callable[[Any], Any] = lambda array: array.data) -> str:
    """Return a hash of the inputs and of what counts as right. The first values of scratch memory are left out.

    `stand_in` gives what is hashed for an array's bytes.
    """
    tolerances: Mapping[str, Any] = {name: tolerance_key(each) for name, each in case.tolerances.items()}
    parts: list[Any] = [case.workload.label, tolerances, case.compare, case.hot]
    for argument in (*case.arguments, *case.returned, *case.storages):
        parts.append(_parameter_key(argument.parameter))
        if isinstance(argument, Scalar):
            parts.append(argument.value)
        else:
            contents = None if argument.role is Role.SCRATCH else argument.data, argument.expected
            parts += [_layout_key(argument.layout), *(each if each is None else stand_in(each) for each in contents)]
    parts += [array.within for array in case.arrays if array.within]
    if case.ranges:
        parts.append(sorted(case.ranges.items()))
    return digest(*parts)
