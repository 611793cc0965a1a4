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
from truetune.verify.tolerance import named_outputs, ranges, tolerances
from truetune.verify.values import as_array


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
    given = dict(_given(job, case.workload, None))
    given |= {each.name: each.value for each in case.arguments if isinstance(each, Scalar)}
    try:
        for array in (each for each in case.arrays if each.data is not None):
            old, values = given[array.name], as_array(changed.get(array.name, array.data), array.layout)
            given[array.name] = type(old)(like(old.array, values)) if isinstance(old, Marked) else like(old, values)
        return _case(job, case.workload, given, Repeats())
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


def _case(job: Job, workload: Workload, given: Mapping[str, Any], repeats: Repeats) -> Case:
    if isinstance(job.reference, KernelReference):
        return _case_with_kernels_outputs(job, workload, given, repeats)
    make = _python_case if isinstance(job.kernel, PythonKernel) else _compiled_case
    case = make(job, workload, given, repeats)
    return replace(case, ranges=ranges(job.ranges, [each.name for each in case.arrays if each.role.is_input]))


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


def _case_with_kernels_outputs(job: Job, workload: Workload, given: Mapping[str, Any], repeats: Repeats) -> Case:
    alone = copy.copy(job)
    alone.reference = None
    case = _case(alone, workload, given, repeats)
    if not any(each.role.is_output for each in case.arrays):
        raise InputError(
            "the job has a reference but no output. Mark each array that is written as tt.Out or tt.InOut."
        )
    right = job.reference.outputs(case)
    arguments = (
        replace(each, expected=right.get(each.name)) if isinstance(each, Array) else each for each in case.arguments
    )
    return replace(case, arguments=tuple(arguments))


def _copier(arrays: Mapping[str, Any]) -> Callable[[str], HostArray]:
    """Return a function that gives an argument's values on the host, and copies each only once."""
    return cache(lambda name: to_host(arrays[name], f"the argument {name}"))


def _unmarked(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.array if isinstance(value, Marked) else value for name, value in given.items()}


def _python_case(job: Job, workload: Workload, given: Mapping[str, Any], repeats: Repeats) -> Case:
    """What a function returns is known only once it has run, so its tolerances are settled in the worker."""
    plain = _unmarked(given)
    origins = {name: origin_of(value) for name, value in plain.items() if is_array(value)}
    on_gpu = any(each.on_gpu for each in origins.values())
    host = _copier(plain)

    def array(name: str) -> Array:
        return _python_array(name, given[name], host(name), origins[name])

    arguments: dict[str, Array | Scalar] = {}
    for name, value in given.items():
        if name in origins and origins[name].on_gpu == on_gpu:
            arguments[name] = repeats.array(name, value, partial(array, name))
        elif isinstance(value, Marked) and name in origins:
            raise InputError(f"{name} is written, and is on the host while other arrays are on a GPU. Move it there.")
        else:
            arguments[name] = kernel_argument(name, value, None) if isinstance(value, Marked) else Scalar(name, value)
    marked = {name: each for name, each in arguments.items() if isinstance(each, Array) and each.role.is_output}
    right = {}
    if job.reference:
        right = named_returns(_call_reference(job, dict(workload.values) | plain), given.keys() - marked.keys())
        if not right:
            raise InputError("reference returns nothing. It must return the right outputs, as the function does.")
        if len(marked) == 1 and right.keys() == {"output"} and "output" not in marked:
            right = dict.fromkeys(marked, right["output"])
    for name in right.keys() & marked.keys():
        arguments[name] = replace(marked[name], expected=expected_bytes(name, right.pop(name), host(name)))
    returned = tuple(_right_return(name, value) for name, value in right.items())
    return Case(workload, tuple(arguments.values()), {}, job.compare, job.cache == "hot", returned)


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
