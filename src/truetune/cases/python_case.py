"""The case of a Python function, whose arguments may be nested and whose outputs may be returned."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from truetune.cases import sides
from truetune.cases.arrays import is_array, origin_of
from truetune.cases.conversion import expected_bytes, kernel_argument, python_array, right_return, unmarked
from truetune.cases.gradients import reference_gradients, requiring_grad
from truetune.cases.inputs import Inputs
from truetune.cases.reference_copies import ReferenceCopies
from truetune.cases.returned import named_returns
from truetune.cases.trees import Found, Tree, with_nested
from truetune.core.arguments import Array, Case, Marked, Role, Scalar
from truetune.core.calls import call, names_taken
from truetune.core.errors import InputError


def python_arguments(
    given: Mapping[str, Any], found: Mapping[str, Found], gpu: int | None
) -> tuple[Array | Scalar, ...]:
    """Return a function's arguments. If any array is on a GPU, arrays on the host are passed on like other objects."""
    values = {name: each.value for name, each in found.items()}
    origins = {name: origin_of(value) for name, value in unmarked(values).items() if is_array(value)}
    on_gpu = any(each.on_gpu for each in origins.values())
    arrays: dict[str, Array] = {}
    for name, value in values.items():
        if name in origins and origins[name].on_gpu == on_gpu:
            arrays[name] = python_array(name, value, gpu)
        elif isinstance(value, Marked) and name in origins:
            raise InputError(f"{name} is written, and is on the host while other arrays are on a GPU. Move it there.")
        elif isinstance(value, Marked):
            kernel_argument(name, value, None)  # raises the error for a marker around something that is no array
    others = {name: Scalar(name, value) for name, value in given.items() if name not in arrays}
    for name in others:
        if nested := {path: values[path] for path in arrays if found[path].argument == name}:
            others[name] = Scalar(name, Tree.of(name, given[name], nested))
    return tuple(arrays.get(name) or others[name] for name in values if name in arrays or name in others)


def with_python_reference(
    inputs: Inputs, case: Case, plain: Mapping[str, Any], copies: ReferenceCopies, gpu: int | None
) -> Case:
    """Return the case with the right values of its arrays, and with what the function must return."""
    arrays, taken = {each.name: each for each in case.arrays}, _taken(inputs, case, plain, copies)
    marked = [name for name, each in arrays.items() if each.role.is_output]
    given = {name: each.value for name, each in with_nested(taken).items() if name in arrays}
    with sides.as_reference(inputs.reference):
        right = named_returns(call(inputs.reference, taken, "reference"), plain.keys() - set(marked))
        gradients = reference_gradients(inputs.reference, right, _unshared(requiring_grad(given), plain))
    if len(marked) == 1 and right.keys() == {"output"} and "output" not in marked:
        right = dict.fromkeys(marked, right["output"])
    after = {name: each.value for name, each in with_nested(taken).items() if name in arrays}
    updated = {
        name: value for name, value in after.items() if value is not plain[name] and _differs(value, plain[name])
    }
    if not right:  # then what it leaves in its arguments must be the outputs
        written = updated.keys() | copies.overwritten().keys()
        if not written:
            raise InputError("reference returns nothing. It must return the right outputs, as the function does.")
        arrays |= {name: replace(arrays[name], role=Role.IN_OUT) for name in written if arrays[name].role is Role.IN}
    else:  # the reference returns the outputs, and may have used a marked argument as working memory
        updated = {name: value for name, value in updated.items() if name not in marked}
    for name, value in (updated | {name: right.pop(name) for name in marked if name in right}).items():
        if copies.is_copied(name) or value is not plain[name]:
            arrays[name] = replace(arrays[name], expected=expected_bytes(value, arrays[name], gpu))
    returned = tuple(right_return(name, value, gpu) for name, value in (right | gradients).items())
    return replace(case.changed(lambda each: arrays[each.name]), returned=returned)


def _unshared(copies: Mapping[str, Any], plain: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the copies of a tensor that is given twice, since each would get only a part of its gradient."""
    starts = [plain[name].data_ptr() for name in copies]
    return {name: each for name, each in copies.items() if starts.count(plain[name].data_ptr()) == 1}


def _taken(inputs: Inputs, case: Case, plain: Mapping[str, Any], copies: ReferenceCopies) -> dict[str, Any]:
    """Return the arguments that the reference names."""
    trees = {e.name: e.value for e in case.arguments if isinstance(e, Scalar) and isinstance(e.value, Tree)}
    leaves = {leaf.name for tree in trees.values() for leaf in tree.leaves}
    values = dict(case.workload.values) | {e.name: plain[e.name] for e in case.arguments if e.name not in leaves}
    taken = {name: values[name] for name in names_taken(inputs.reference, values, "reference")}
    for name, value in taken.items():
        if name in trees:
            taken[name] = trees[name].filled(name, lambda leaf: copies[leaf.name])
        elif name in plain and is_array(value):
            taken[name] = copies[name]
    return taken


def _differs(array: Any, original: Any) -> bool:
    """Return whether an array of the same shape has other values. NaN counts as equal to NaN."""
    try:
        if array.shape != original.shape:
            return False
        return bool(((array != original) & ((array == array) | (original == original))).any())
    except (TypeError, ValueError, RuntimeError):  # its library cannot compare this type
        return False
