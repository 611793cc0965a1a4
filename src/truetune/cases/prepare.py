"""From a job's `arguments` and `reference` to what a device is given."""

import copy
import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from truetune.cases.arrays import (
    is_array,
    like,
)
from truetune.cases.conversion import copier, expected_bytes, kernel_argument, right_return, unmarked
from truetune.cases.job import Job, KernelReference, PythonKernel
from truetune.cases.python_case import python_case
from truetune.cases.repeats import Repeats, protected
from truetune.cases.sharing import Place, places_of, with_storages
from truetune.cases.trees import Tree, with_nested
from truetune.core.arguments import RETURN, Array, Case, Marked, Scalar
from truetune.core.calls import call, names_taken, parameters_of, resolve
from truetune.core.errors import InputError, kind_of
from truetune.core.faults import stop_if_raised
from truetune.core.workload import Workload
from truetune.verify.tolerance import named_outputs, ranges, tolerances
from truetune.verify.values import as_array

# A range that no value may move out of, so that a module's weights grow no larger, nor change sign.
_AS_GIVEN = (0.0, 0.0)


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
    found = with_nested(given)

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
    found = with_nested(given)
    if isinstance(job.kernel, PythonKernel):
        case = python_case(job, workload, given, found, repeats)
    else:
        case = _compiled_case(job, workload, given, repeats)
    inputs = [each.name for each in case.arrays if each.role.is_input]
    stated = {name: _AS_GIVEN for name in inputs if found[name].is_weight} | ranges(job.ranges, inputs)
    if places is None:
        places = places_of({each.name: found[each.name].value for each in case.arrays})
    return with_storages(replace(case, ranges=stated), places)


def _compiled_case(job: Job, workload: Workload, given: Mapping[str, Any], repeats: Repeats) -> Case:
    plain = unmarked(given)
    arrays, host = [name for name in plain if is_array(plain[name])], copier(plain)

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
    returned = (right_return(RETURN, np.asarray(right.pop(RETURN))),) if RETURN in right.keys() - outputs else ()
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
