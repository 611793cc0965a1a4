"""The key of a case."""

from collections.abc import Callable
from typing import Any

from truetune.core.arguments import Case, Role, Scalar
from truetune.keys.digest import digest


def case_key(case: Case, stand_in: Callable[[Any], Any] = lambda array: array.data) -> str:
    """Return a hash of the inputs and of what counts as right. The first values of scratch memory are left out.

    `stand_in` gives what is hashed for an array's bytes.
    """
    parts: list[Any] = [case.workload.label, case.tolerances, case.compare, case.hot]
    for argument in (*case.arguments, *case.returned, *case.storages):
        parts.append(argument.parameter)
        if isinstance(argument, Scalar):
            parts.append(argument.value)
        else:
            contents = None if argument.role is Role.SCRATCH else argument.data, argument.expected
            parts += [argument.layout, *(each if each is None else stand_in(each) for each in contents)]
    parts += [array.within for array in case.arrays if array.within]
    if case.ranges:
        parts.append(sorted(case.ranges.items()))
    return digest(*parts)
