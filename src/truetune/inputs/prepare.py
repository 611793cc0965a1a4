"""From a job's `arguments` and `reference` to what a device is given."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from numbers import Number
from typing import Any

import numpy as np

from truetune.core.arguments import RETURN, Array, Case, Layout, Marked, Origin, Role, Scalar
from truetune.core.calls import call, names_taken, parameters_of, resolve
from truetune.core.errors import InputError, kind_of
from truetune.core.faults import stop_if_raised
from truetune.core.workload import Workload
from truetune.inputs.arrays import (
    LIBRARIES,
    HostArray,
    has_gaps,
    in_memory_order,
    is_array,
    layout_of,
    library_of,
    like,
    origin_of,
    row_major,
    to_host,
)
from truetune.inputs.job import Job, KernelReference, PythonKernel
from truetune.inputs.repeats import Repeats, protected
from truetune.inputs.returned import named_returns
from truetune.inputs.sharing import Place, places_of, with_storages
from truetune.inputs.trees import Found, Tree, arrays_in
from truetune.verify.tolerance import named_outputs, ranges, tolerances
from truetune.verify.values import as_array

_AS_GIVEN = (
    0.0,
    0.0,
)  # a range that no value may move out of, so that a module's weights grow no larger, nor change sign


def prepare_case(job: Job, workload: Workload, seed: int | None = None, repeats: Repeats | None = None) -> Case:
    """Call the job's functions for one workload, and copy what they return. Without `seed`, it is the timed case."""
    return _case(job, workload, _given(job, workload, seed), repeats or Repeats())


def given_names(job: Job) -> list[str]:
    """Return the names of a job's arguments and workload axes."""
    return [*_given(job, job.workloads[0], None), *job.workloads[0].values]


def seed_parameter(job: Job) -> inspect.Parameter | None:
    """Return the parameter through which `arguments` gives further cases, if it has one."""
    if not callable(job.arguments) or "seed" in job.workloads[0].values:
        return None
    return next((each for each in parameters_of(job.arguments) if each.name == "seed"), None)


def with_inputs(job: Job, case: Case, changed: Mapping[str, Any]) -> Case | None:
    """Return a case with other bytes in some inputs, and the reference's outputs for those. None if it gives none."""
    given, data = _given(job, case.workload, None), {**case.data, **changed}
    found = _with_nested(job, given)

    def varied(array: Array) -> Any:
        storage, start = array.within or (array.name, 0)
        old, values = found[array.name].value, as_array(data[storage][start:][: array.layout.nbytes], array.layout)
        return type(old)(like(old.array, values)) if isinstance(old, Marked) else like(old, values)

    try:
        made = {each.name: varied(each) for each in case.arrays if each.within or each.data is not None}
        scalars = {each.name: each.value for each in case.arguments if isinstance(each, Scalar)}
        for name, value in scalars.items():
            if isinstance(value, Tree):
                scalars[name] = value.filled(name, lambda leaf: made.pop(leaf.name, found[leaf.name].value))
        places = {each.name: Place(*each.within) for each in case.arrays if each.within}
        return _case(job, case.workload, {**given, **scalars, **made}, Repeats(), places)
    except InputError as error:  # the inputs break what the reference assumes of them
        stop_if_raised(error)
        return None


def _given(job: Job, workload: Workload, seed: int | None) -> Mapping[str, Any]:
    if seed is None and (parameter := seed_parameter(job)) and parameter.default is parameter.empty:
        seed = 0
    values = workload.values if seed is None else workload.values | {"seed": seed}
    given = {} if job.arguments is None else resolve(job.arguments, values, "arguments")
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(
            f"arguments must return a dictionary of named values in the kernel's order, not {kind_of(given)}."
        )
    return given


def _case(
    job: Job, workload: Workload, given: Mapping[str, Any], repeats: Repeats, places: Mapping[str, Place] | None = None
) -> Case:
    """Without `places`, the arrays share the memory that they share as given."""
    if isinstance(job.reference, KernelReference):
        return _case_with_kernels_outputs(job, workload, given, repeats, places)
    found = _with_nested(job, given)
    if isinstance(job.kernel, PythonKernel):
        case = _python_case(job, workload, given, found, repeats)
    else:
        case = _compiled_case(job, workload, given, repeats)
    inputs = [each.name for each in case.arrays if each.role.is_input]
    stated = {name: _AS_GIVEN for name in inputs if found[name].is_weight} | ranges(job.ranges, inputs)
    if places is None:
        places = places_of({each.name: found[each.name].value for each in case.arrays})
    return with_storages(replace(case, ranges=stated), places)


def _with_nested(job: Job, given: Mapping[str, Any]) -> dict[str, Found]:
    """Return the arguments by name and, for a Python function, the arrays within them by their paths."""
    found = {name: Found(value, is_weight=False) for name, value in given.items()}
    for name, value in given.items() if isinstance(job.kernel, PythonKernel) else ():
        found |= arrays_in(name, value)
    return found


def _compiled_case(job: Job, workload: Workload, given: Mapping[str, Any], repeats: Repeats) -> Case:
    plain = _unmarked(given)
    arrays, host = [name for name in plain if is_array(plain[name])], _copier(plain)

    def argument(name: str) -> Any:
        return kernel_argument(name, given[name], host(name) if name in arrays else None)

    arguments = {
        name: repeats.array(name, value, partial(argument, name)) if name in arrays else argument(name)
        for name, value in given.items()
    }
    outputs = {name: each for name, each in arguments.items() if isinstance(each, Array) and each.role.is_output}
    right = {}
    if job.reference and given:
        right = dict(_reference_outputs(job, dict(workload.values) | plain, list(outputs), arrays))
    returned = (_right_return(RETURN, np.asarray(right.pop(RETURN))),) if RETURN in right.keys() - outputs else ()
    for name, value in right.items():
        arguments[name] = replace(outputs[name], expected=expected_bytes(name, value, host(name)))
    compared = {name: array.layout.dtype for name, array in outputs.items()}
    if getattr(job.kernel, "may_return", False):  # its type is learnt in the worker, which settles its tolerance
        compared.setdefault(RETURN, "" if outputs else "float64")
    allowed = tolerances(job.tolerance, compared)
    return Case(workload, tuple(arguments.values()), allowed, job.compare, job.cache == "hot", returned)


def _case_with_kernels_outputs(
    job: Job, workload: Workload, given: Mapping[str, Any], repeats: Repeats, places: Mapping[str, Place] | None
) -> Case:
    alone = copy.copy(job)
    alone.reference = None
    case = _case(alone, workload, given, repeats, places)
    if not any(each.role.is_output for each in case.arrays):
        raise InputError(
            "the job has a reference but no output. Mark each array that is written as tt.Out or tt.InOut."
        )
    right = job.reference.outputs(case)
    return case.changed(lambda each: replace(each, expected=right.get(each.name)))


def _copier(arrays: Mapping[str, Any]) -> Callable[[str], HostArray]:
    """Return a function that gives an argument's values on the host, and copies each only once."""
    return cache(lambda name: to_host(arrays[name], f"the argument {name}"))


def _unmarked(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.array if isinstance(value, Marked) else value for name, value in given.items()}


def _python_case(
    job: Job, workload: Workload, given: Mapping[str, Any], found: Mapping[str, Found], repeats: Repeats
) -> Case:
    """What a function returns is known only once it has run, so its tolerances are settled in the worker."""
    values = {name: each.value for name, each in found.items()}
    plain = _unmarked(values)
    origins = {name: origin_of(value) for name, value in plain.items() if is_array(value)}
    on_gpu = any(each.on_gpu for each in origins.values())
    host = _copier(plain)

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
    values = dict(workload.values) | {
        name: value for name, value in plain.items() if name in others or name in arrays.keys() - leaves
    }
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
    after = {name: each.value for name, each in _with_nested(job, taken).items() if name in arrays}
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
    return arrays, tuple(_right_return(name, value) for name, value in right.items())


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


def _right_return(name: str, value: Any) -> Array:
    host = to_host(value, f"the reference's {name}")
    values = host.values
    layout = Layout(host.dtype, values.itemsize, values.shape, row_major(values.shape))
    return Array(name, Role.OUT, layout, None, in_memory_order(values, np.empty(values.shape, values.dtype)))


def kernel_argument(name: str, value: Any, host: HostArray | None) -> Array | Scalar:
    if host is None:
        if isinstance(value, Marked):
            marker = f"tt.{type(value).__name__}"
            raise InputError(f"{marker} takes an array, such as np.zeros(n), but {name} has {kind_of(value.array)}.")
        if not (value is None or isinstance(value, int | float | np.generic)):
            way = (
                "its parts, such as indptr, indices and data" if hasattr(value, "nnz") else "a NumPy array or a number"
            )
            way = "its size as the kernel's shared_bytes instead" if type(value).__name__ == "LocalMemory" else way
            raise InputError(f"the argument {name} is {kind_of(value)}. Pass {way}.")
        return Scalar(name, value)
    role = value.role if isinstance(value, Marked) else Role.IN
    layout = layout_of(host, f"the argument {name}")
    data = None if role is Role.OUT else in_memory_order(host.values, host.values)
    return Array(
        name, role, layout, data, origin=Origin(library_of(value.array if isinstance(value, Marked) else value))
    )


def _reference_outputs(
    job: Job, values: Mapping[str, Any], outputs: list[str], arrays: Collection[str]
) -> Mapping[str, Any]:
    returned, advice = _call_reference(job, values), "tt.Out, or as tt.InOut if the kernel also reads it"
    for name in returned if isinstance(returned, Mapping) else ():
        if name in arrays and name not in outputs:
            raise InputError(f"reference returns {name}, but that argument is not an output. Mark it as {advice}.")
    if getattr(job.kernel, "may_return", False):
        if isinstance(returned, Mapping) and RETURN in returned:
            outputs = [*outputs, RETURN]
        elif not outputs and isinstance(returned, Number | np.generic):
            outputs = [RETURN]
    if not outputs:
        raise InputError(f"the job has a reference but no output. Mark each array that is written as {advice}.")
    return named_outputs(returned, outputs)


def _call_reference(job: Job, values: Mapping[str, Any]) -> Any:
    assert job.reference is not None
    taken = {name: values[name] for name in names_taken(job.reference, values, "reference")}
    copies = {name: protected(value) for name, value in taken.items() if is_array(value)}  # it may work in place
    return call(job.reference, taken | copies, "reference")


def expected_bytes(name: str, value: Any, output: HostArray) -> Any:
    """Return a reference's values in the type and memory order of the output."""
    given = to_host(value, f"the reference's {name}")
    if given.values.dtype.kind == "c" and output.values.dtype.kind != "c":
        raise InputError(
            f"reference returns {name} as {given.dtype}, but the argument is {output.dtype}. Make them alike."
        )
    shape, wanted = given.values.shape, output.values.shape
    reshaped = sum(extent > 1 for extent in shape) > 1 and sum(extent > 1 for extent in wanted) > 1
    if given.values.size != output.values.size or (
        reshaped and given.values.squeeze().shape != output.values.squeeze().shape
    ):
        raise InputError(f"reference returns {name} with shape {shape}, but the argument has shape {wanted}.")
    return in_memory_order(given.converted(output.dtype, output.values.dtype).reshape(wanted), output.values)
