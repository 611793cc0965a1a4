"""The part of a job that says what its cases are."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from truetune.cases.job import Job, PythonKernel
from truetune.core.arguments import Case
from truetune.core.calls import parameters_of, resolve
from truetune.core.errors import InputError, kind_of
from truetune.core.workload import Workload


@dataclass(frozen=True)
class Inputs:
    """The settings of a `Job` that its cases are made from. `Job` describes them."""

    arguments: Any
    reference: Any
    tolerance: Any
    ranges: Any
    compare: Callable[[Any, Any], Any] | None
    hot: bool
    is_python: bool  # the kernel takes any object, and may return its outputs
    may_return: bool  # the kernel is a compiled function that may return a value

    @staticmethod
    def of(job: Job) -> "Inputs":
        return Inputs(
            job.arguments,
            job.reference,
            job.tolerance,
            job.ranges,
            job.compare,
            hot=job.cache == "hot",
            is_python=isinstance(job.kernel, PythonKernel),
            may_return=getattr(job.kernel, "may_return", False),
        )

    def seed_parameter(self, workload: Workload) -> inspect.Parameter | None:
        """Return the parameter through which `arguments` gives further cases, if it has one."""
        if not callable(self.arguments) or "seed" in workload.values:
            return None
        return next((each for each in parameters_of(self.arguments) if each.name == "seed"), None)

    def given(self, workload: Workload, seed: int | None = None) -> Mapping[str, Any]:
        """Call `arguments`. Without `seed`, it gives the timed case."""
        if seed is None and (parameter := self.seed_parameter(workload)) and parameter.default is parameter.empty:
            seed = 0
        values = workload.values if seed is None else workload.values | {"seed": seed}
        given = {} if self.arguments is None else resolve(self.arguments, values, "arguments")
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise InputError(
                f"arguments must return a dictionary of named values in the kernel's order, not {kind_of(given)}."
            )
        return given


class WholeCase(dict[str, Any]):
    """What `arguments` gives for a captured launch. It makes the case itself, as markers cannot describe its arrays."""

    def __init__(self, case: Callable[[Inputs, Workload, int | None], Case]) -> None:
        """`case` takes the GPU to make the arrays on, or None for the host."""
        super().__init__()
        self.case = case


def given_names(job: Job) -> list[str]:
    """Return the names of a job's arguments and workload axes."""
    return [*Inputs.of(job).given(job.workloads[0]), *job.workloads[0].values]
