"""From what `arguments` gives to a case, with the outputs of `reference`."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np

from truetune.cases.arrays import like
from truetune.cases.conversion import expected_bytes, kernel_argument, right_return, unmarked
from truetune.cases.inputs import Inputs, WholeCase
from truetune.cases.job import KernelReference
from truetune.cases.libraries import lend_once_written
from truetune.cases.python_case import python_arguments, with_python_reference
from truetune.cases.reference_copies import ReferenceCopies
from truetune.cases.sharing import Address, places_of, with_storages
from truetune.cases.storage import as_parts, gpu_holding, located, rewritten
from truetune.cases.trees import Tree, with_nested
from truetune.core.arguments import RETURN, Array, Case, Marked, Scalar
from truetune.core.calls import call, names_taken
from truetune.core.dtypes import dtype_named
from truetune.core.errors import InputError
from truetune.core.memory import LARGE, Change, Parts, Region
from truetune.core.workload import Workload
from truetune.verify.chunks import chunk_digests, size_of
from truetune.verify.tolerance import named_outputs, ranges, tolerances, with_values
from truetune.verify.values import as_array

# The arguments, and the addresses of any that were rebuilt as separate arrays but must still share memory.
Given = tuple[Mapping[str, Any], Mapping[str, Address]]

# A range that no value may move out of, so that a module's weights grow no larger, nor change sign.
_AS_GIVEN = (0.0, 0.0)


def prepare_case(inputs: Inputs, workload: Workload, give: Callable[[], Given], gpu: int | None) -> Case:
    """Make a case from what `give` returns. Arrays on this `gpu` stay there, and all others are copied to the host.

    `give` is called again if the reference overwrites an array of which no copy fits.
    """
    if isinstance(inputs.reference, KernelReference):
        return _with_kernels_outputs(prepare_case(replace(inputs, reference=None), workload, give, gpu), inputs)
    case, overwritten = _case(inputs, workload, *give(), gpu)
    if overwritten:
        case = case.changed(lambda each: replace(each, data=None))  # its memory must be free first
        again, _ = _case(replace(inputs, reference=None), workload, *give(), gpu)
        held_as = {each.name: each.within[0] if each.within else each.name for each in again.arrays}
        case = case.with_data({each.name: again.data.get(held_as[each.name]) for each in case.held})
        case = case.changed(lambda each: replace(each, expected=overwritten.get(each.name, each.expected)))
    return case.changed(_narrowed)


def changed_inputs(case: Case, given: Mapping[str, Any], changes: Mapping[str, Change]) -> Given:
    """Return the arguments of a case after changes to its inputs, as arrays of the kinds that were `given`."""
    found, data = with_nested(given), case.data
    for array in case.held:
        if array.name in changes:
            data[array.name] = rewritten(data[array.name], dtype_named(array.layout.dtype), changes[array.name])
    places = {}

    def varied(array: Array) -> Any:
        storage, start = array.within or (array.name, 0)
        old, held = found[array.name].value, data[storage]
        if isinstance(held, Region):
            region = held.part(start, array.layout.nbytes)
            new = lend_once_written(region, array.layout, array.origin, gpu_holding(held))
            weakref.finalize(new, lambda kept: None, held)  # keeps the memory alive for as long as the new array
        else:
            model = old.array if isinstance(old, Marked) else old
            new = like(model, as_array(held[start:][: array.layout.nbytes], array.layout))
            places[array.name] = Address(storage, start)
        return type(old)(new) if isinstance(old, Marked) else new

    made = {each.name: varied(each) for each in case.arrays if each.within or each.data is not None}
    scalars = {each.name: each.value for each in case.arguments if isinstance(each, Scalar)}
    for name, value in scalars.items():
        if isinstance(value, Tree):
            scalars[name] = value.filled(name, lambda leaf: made.pop(leaf.name, found[leaf.name].value))
    return {**given, **scalars, **made}, places


def _case(
    inputs: Inputs, workload: Workload, given: Mapping[str, Any], places: Mapping[str, Address], gpu: int | None
) -> tuple[Case, dict[str, Parts]]:
    """Return the case, and what the reference has overwritten of its arrays."""
    if isinstance(given, WholeCase):
        return given.case(inputs, workload, gpu), {}
    found = with_nested(given)
    values = {name: each.value for name, each in found.items()}
    if inputs.is_python:
        arguments = python_arguments(given, found, gpu)
    else:
        arguments = tuple(kernel_argument(name, value, gpu) for name, value in given.items())
    scalars = {e.name: e.value for e in arguments if isinstance(e, Scalar) and not isinstance(e.value, Tree)}
    compare = inputs.compare and with_values(inputs.compare, {**workload.values, **scalars})
    case = Case(workload, arguments, {}, compare, inputs.hot)
    places = places_of({each.name: values[each.name] for each in case.arrays}) | dict(places)
    overwritten = {}
    if inputs.reference and (given or inputs.is_python):
        copies = ReferenceCopies(with_storages(case, places), unmarked(values))
        with_reference = with_python_reference if inputs.is_python else _with_compiled_reference
        case = with_reference(inputs, case, unmarked(values), copies, gpu)
        overwritten = copies.overwritten()
    read = [each.name for each in case.arrays if each.role.is_input]
    stated = {name: _AS_GIVEN for name in read if found[name].is_weight} | ranges(inputs.ranges, read)
    return with_storages(replace(case, ranges=stated, tolerances=_tolerances(inputs, case)), places), overwritten


def _tolerances(inputs: Inputs, case: Case) -> Mapping[str, Any]:
    """Return a compiled kernel's tolerances. A function gets its own in the worker, once its outputs are known."""
    if inputs.is_python:
        return {}
    compared = {each.name: each.layout.dtype for each in case.arrays if each.role.is_output}
    if inputs.may_return:
        compared.setdefault(RETURN, "" if compared else "float64")
    return tolerances(inputs.tolerance, compared)


def _narrowed(array: Array) -> Array:
    """Of a large array that the reference barely changes, keep the right values of the changed chunks alone."""
    data, right = array.data, array.expected
    if data is None or right is None or isinstance(right, Parts) or size_of(data) < LARGE:
        return array
    return replace(array, expected=as_parts(right, chunk_digests(*located(data))) or right)


def _with_kernels_outputs(case: Case, inputs: Inputs) -> Case:
    if not any(each.role.is_output for each in case.arrays):
        raise InputError(
            "the job has a reference but no output. Mark each array that is written as tt.Out or tt.InOut."
        )
    right = inputs.reference.outputs(case)
    return case.changed(lambda each: replace(each, expected=right.get(each.name)))


def _with_compiled_reference(
    inputs: Inputs, case: Case, plain: Mapping[str, Any], copies: ReferenceCopies, gpu: int | None
) -> Case:
    arrays = {each.name: each for each in case.arrays}
    values = dict(case.workload.values) | {each.name: plain[each.name] for each in case.arguments}
    taken = names_taken(inputs.reference, values, "reference")
    returned = call(inputs.reference, values | {name: copies[name] for name in taken if name in arrays}, "reference")
    right = dict(named_outputs(returned, _outputs_of(inputs, arrays, returned)))
    if RETURN in right and RETURN not in arrays:
        case = replace(case, returned=(right_return(RETURN, np.asarray(right.pop(RETURN)), None),))
    expected = {
        name: expected_bytes(value, arrays[name], gpu)
        for name, value in right.items()
        if copies.is_copied(name) or value is not plain[name]
    }
    return case.changed(lambda each: replace(each, expected=expected.get(each.name, each.expected)))


def _outputs_of(inputs: Inputs, arrays: Mapping[str, Array], returned: Any) -> list[str]:
    """Return the names of the outputs that a reference may give."""
    outputs = [name for name, each in arrays.items() if each.role.is_output]
    advice = "tt.Out, or as tt.InOut if the kernel also reads it"
    named = returned if isinstance(returned, Mapping) else ()
    if unmarked_outputs := [name for name in named if name in arrays and name not in outputs]:
        raise InputError(
            f"reference returns {unmarked_outputs[0]}, but that argument is not an output. Mark it as {advice}."
        )
    if inputs.may_return and (RETURN in named or (not outputs and isinstance(returned, Number | np.generic))):
        outputs.append(RETURN)
    if not outputs:
        raise InputError(f"the job has a reference but no output. Mark each array that is written as {advice}.")
    return outputs
