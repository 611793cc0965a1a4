"""The keys of a case."""

from collections.abc import Mapping
from typing import Any

from truetune.core.arguments import Case, Role, Scalar
from truetune.keys.digest import digest

Digests = Mapping[str, tuple[str, str]]  # by array: of its first values and of its right ones, where it has any


def shape_key(case: Case) -> str:
    """Return a hash of the workload, the scalars, and the arrays' types and layouts."""
    parts: list[Any] = [case.workload.label]
    for each in case.arguments:
        parts.append((each.name, each.value) if isinstance(each, Scalar) else (each.name, each.layout, each.within))
    return digest(parts)


def inputs_key(case: Case, digests: Digests) -> str:
    """Return a hash of all that `arguments` gave. The first values of scratch memory are left out."""
    return digest(shape_key(case), [digests[each.name][0] for each in case.held if each.role is not Role.SCRATCH])


def case_key(case: Case, digests: Digests, with_right_values: bool = True) -> str:
    """Return a hash of the inputs and of what counts as right, apart from a `compare` function."""
    outputs = [(each.parameter, each.layout) for each in (*case.held, *case.returned)]
    right = [each[1] for each in digests.values()] if with_right_values else None
    return digest(inputs_key(case, digests), outputs, right, case.tolerances, sorted(case.ranges.items()), case.hot)
