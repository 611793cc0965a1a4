"""The texts that the store's keys are hashed from.

They are part of the store's format. Each is written out here, so that renaming a class or adding a field cannot make
stored trials stale.
"""

from collections.abc import Callable, Mapping
from typing import Any

from truetune.core.arguments import Case, Layout, Parameter, Role, Scalar
from truetune.keys.digest import digest
from truetune.keys.spelling import spelled, tolerance_key

_ROLES = {
    None: "None",
    Role.IN: "<Role.IN: 'in'>",
    Role.OUT: "<Role.OUT: 'out'>",
    Role.IN_OUT: "<Role.IN_OUT: 'in_out'>",
    Role.SCRATCH: "<Role.SCRATCH: 'scratch'>",
    Role.CONSTANT: "<Role.CONSTANT: 'constant'>",
}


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
