"""The case of a Python function, whose arguments may be nested and whose outputs may be returned."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from truetune.cases.arrays import (
    LIBRARIES,
    HostArray,
    has_gaps,
    in_memory_order,
    is_array,
    layout_of,
    origin_of,
)
from truetune.cases.conversion import copier, expected_bytes, kernel_argument, right_return, unmarked
from truetune.cases.job import Job
from truetune.cases.repeats import Repeats, protected
from truetune.cases.returned import named_returns
from truetune.cases.trees import Found, Tree, with_nested
from truetune.core.arguments import Array, Case, Marked, Origin, Role, Scalar
from truetune.core.calls import call, names_taken
from truetune.core.errors import InputError
from truetune.core.workload import Workload


def python_case(
    job: Job, workload: Workload, given: Mapping[str, Any], found: Mapping[str, Found], repeats: Repeats
) -> Case:
    """What a function returns is known only once it has run, so its tolerances are settled in the worker."""
    values = {name: each.value for name, each in found.items()}
    plain = unmarked(values)
    origins = {name: origin_of(value) for name, value in plain.items() if is_array(value)}
    on_gpu = any(each.on_gpu for each in origins.values())
    host = copier(plain)

    def array(name: str) -> Array:
        return _python_array(name, values[name], host(name), origins[name])

    arrays: dict[str, Array] = {}
    for name, value in values.items():
        if name in origins and origins[name].on_gpu == on_gpu:
            arrays[name] = repeats.array(name, value, partial(array, name))
        elif isinstance(value, Marked) and name in origins:
            raise InputError(f"{name} is written, and is on the host while other arrays are on a GPU. Move it there.")
        elif isinstance(value, Marked):
            kernel_argument(name, value, None)  # which says what the marker takes
    others = {name: Scalar(name, value) for name, value in given.items() if name not in arrays}
    for name in others:
        if nested := {path: values[path] for path in arrays if found[path].argument == name}:
            others[name] = Scalar(name, Tree.of(name, given[name], nested))
    returned: tuple[Array, ...] = ()
    if job.reference:
        arrays, returned = _with_right_outputs(job, workload, others, arrays, plain, host)
    arguments = tuple(arrays.get(name) or others[name] for name in values if name in arrays or name in others)
    return Case(workload, arguments, {}, job.compare, job.cache == "hot", returned)


def _with_right_outputs(
    job: Job,
    workload: Workload,
    others: Mapping[str, Scalar],
    arrays: Mapping[str, Array],
    plain: Mapping[str, Any],
    host: Callable[[str], HostArray],
) -> tuple[dict[str, Array], tuple[Array, ...]]:
    """Call a function's reference on copies. Return the arrays with their right values, and what must be returned."""
    trees = {name: each.value for name, each in others.items() if isinstance(each.value, Tree)}
    leaves = {leaf.name for tree in trees.values() for leaf in tree.leaves}
    whole_arguments = others.keys() | (arrays.keys() - leaves)
    values = dict(workload.values) | {name: value for name, value in plain.items() if name in whole_arguments}
    taken = {name: values[name] for name in names_taken(job.reference, values, "reference")}
    for name, value in taken.items():
        if name in trees:
            taken[name] = trees[name].filled(name, lambda leaf: protected(plain[leaf.name]))
        elif is_array(value):
            taken[name] = protected(value)
    marked = [name for name, each in arrays.items() if each.role.is_output]
    right = named_returns(call(job.reference, taken, "reference"), plain.keys() - set(marked))
    if len(marked) == 1 and right.keys() == {"output"} and "output" not in marked:
        right = dict.fromkeys(marked, right["output"])
    after = {name: each.value for name, each in with_nested(taken).items() if name in arrays}
    updated = {name: value for name, value in after.items() if _differs(value, plain[name])}
    if not right:  # then what it leaves in its arguments must be the outputs
        arrays = {
            name: replace(each, role=Role.IN_OUT) if name in updated and each.role is Role.IN else each
            for name, each in arrays.items()
        }
    elif marked:  # it may have used a marked one as working memory
        updated = {name: value for name, value in updated.items() if name not in marked}
    if not right and not updated:
        raise InputError("reference returns nothing. It must return the right outputs, as the function does.")
    outputs = updated | {name: right.pop(name) for name in marked if name in right}
    arrays = {
        name: replace(each, expected=expected_bytes(name, outputs[name], host(name))) if name in outputs else each
        for name, each in arrays.items()
    }
    return arrays, tuple(right_return(name, value) for name, value in right.items())


def _differs(array: Any, original: Any) -> bool:
    """Return whether an array of the same shape has other values."""
    try:
        return array.shape == original.shape and bool(((array != original) & (original == original)).any())
    except (TypeError, ValueError, RuntimeError):  # its library cannot compare this type
        return False


def _python_array(name: str, value: Any, host: HostArray, origin: Origin) -> Array:
    role, values = value.role if isinstance(value, Marked) else Role.IN, host.values
    if role is Role.CONSTANT or origin.library not in LIBRARIES:
        what = "a tt.Constant" if role is Role.CONSTANT else f"an array of {origin.library}"
        raise InputError(f"the argument {name} is {what}. A function takes arrays of NumPy, torch, CuPy or JAX.")
    layout = layout_of(host, f"the argument {name}", allow_gaps=True)
    if role is not Role.OUT:
        return Array(name, role, layout, in_memory_order(values, values), origin=origin)
    if has_gaps(values):  # they must keep their values, so only the elements are poisoned
        poison = np.full(values.itemsize, 0xFF, np.uint8).view(values.dtype)
        return Array(name, Role.IN_OUT, layout, in_memory_order(poison, values), origin=origin)
    return Array(name, role, layout, None, origin=origin)
