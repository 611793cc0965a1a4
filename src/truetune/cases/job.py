"""One question: which config of this kernel is fastest on these workloads?"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from numbers import Real
from typing import Any, Literal, Protocol, runtime_checkable

from truetune.cases.metrics import Metrics
from truetune.core.arguments import Case
from truetune.core.backend import Backend
from truetune.core.calls import call
from truetune.core.config import Config
from truetune.core.errors import InputError, kind_of, placed, suggest
from truetune.core.workload import MAX_WORKLOADS, Weights, Workload, expand, listed
from truetune.space.space import Space

ToleranceSetting = float | tuple[float, float]
RangeSetting = tuple[float | None, float | None]


@runtime_checkable
class Kernel(Protocol):
    """What a job tunes."""

    name: str

    def space(self) -> Space:
        """Return the space that the kernel declares itself, for a job that gives none."""

    def backend(self, job: "Job", cases: Sequence[Case]) -> Backend:
        """Read the sources, refuse a job that does not fit them, and return the backend. The cases hold no data."""


class PythonKernel(ABC):
    """A kernel that is Python code. It takes any object and any strides, and may return its outputs."""

    @abstractmethod
    def widened(self, job: "Job") -> Space:
        """Return the job's space, with the choices that the kernel adds."""


class KernelReference(ABC):
    """Stands for a `reference` that is a kernel, once the job is being tuned."""

    @abstractmethod
    def outputs(self, case: Case) -> dict[str, Any]:
        """Run the kernel on a case, and return the bytes of each output by name."""

    @abstractmethod
    def key(self, case: Case) -> str:
        """Return a hash of the kernel. Its outputs would not serve, as atomics may round differently in each run."""

    @abstractmethod
    def close(self) -> None: ...


class Job:
    """A kernel, its space, its workloads, and what a right answer is.

    Every function here is called with the values that it names.

    Args:
        kernel: a `CKernel`, `CudaKernel`, `OpenCLKernel`, `TritonKernel`, `Function` or `Command`.
        space: the configs. Without it, the source's `%RANGE%` lines give them.
        workloads: axis names and their values. On an axis named like `n{io}`, later values count more.
            Or a list of dictionaries, one for each workload.
        arguments: from a workload's values to the kernel's arguments, as a dictionary in the kernel's order.
            If it takes `seed`, a pick is also checked on the cases of other seeds.
        check_on: more values for some axes, on which a pick is checked but never timed.
        reference: from the inputs to a dictionary of the right outputs. Or a compiled kernel, such as a naive one,
            that takes the same arguments.
        tolerance: a relative error or an `(rtol, atol)` pair, for all float outputs or by output name.
        ranges: the least and the greatest value that can occur, such as `{"x": (0, None)}`, by input name or for all.
            Without it, a pick must also be right on inputs of both signs, and on larger ones.
        compare: `compare(actual, expected)` replaces the comparison of each output. It fails a variant by
            returning False or raising AssertionError. It may also name inputs, outputs, `name`, `outputs` and
            `expected_outputs`.
        weights: a list per axis, one list over all workloads, or a function of the axes.
        needs: from a config and workload to what it needs (`threads`, `blocks`, `shared_bytes`,
            `static_shared_bytes`), so that one over a hard limit is screened without a build.
        cache: "cold" clears the caches before each timed launch; "hot" runs it once before instead.
        name: what results and the store call the job. By default, the kernel's name.
        each: find a pick for each workload, from one search.
        metrics: further columns for the results, such as `{"GB/s": lambda seconds, n: 8 * n / seconds / 1e9}`.
        operations: the arithmetic that one launch must do, or a function of the axes that gives it, for `explain`.
    """

    def __init__(
        self,
        kernel: Kernel,
        space: Space | None = None,
        *,
        workloads: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]] | Iterable[Workload] | None = None,
        arguments: Callable[..., Mapping[str, Any]] | Mapping[str, Any] | None = None,
        reference: Callable[..., Any] | Kernel | None = None,
        tolerance: ToleranceSetting | Mapping[str, ToleranceSetting] | None = None,
        compare: Callable[[Any, Any], Any] | None = None,
        weights: Weights | None = None,
        needs: Callable[..., Mapping[str, int]] | None = None,
        cache: Literal["cold", "hot"] = "cold",
        name: str | None = None,
        check_on: Mapping[str, Iterable[Any]] | None = None,
        each: bool = False,
        metrics: Mapping[str, Callable[..., float]] | None = None,
        ranges: RangeSetting | Mapping[str, RangeSetting] | None = None,
        operations: float | Callable[..., float] | None = None,
    ) -> None:
        if not isinstance(kernel, Kernel):
            raise InputError(f"a job's first argument must be a kernel such as tt.CKernel(path, name), not {kernel!r}.")
        if space is not None and not isinstance(space, Space):
            raise InputError('space must be a tt.Space, such as tt.Space({"TILE": [8, 16]}).')
        if cache not in ("cold", "hot"):
            raise InputError(f'cache must be "cold" or "hot", not {cache!r}.')
        if not isinstance(each, bool):
            raise InputError(f"each must be True or False, not {each!r}. The workloads go in workloads=.")
        if isinstance(reference, Kernel) and not hasattr(reference, "generator"):
            raise InputError(
                "a reference that is a kernel must be C, Fortran, CUDA or OpenCL. Give Python as a function."
            )
        by_function = None if isinstance(reference, Kernel) else reference
        for what, function in (("reference", by_function), ("compare", compare), ("needs", needs)):
            if function is not None and not callable(function):
                raise InputError(f"{what} must be a function, not {kind_of(function)}.")
        self.kernel = kernel
        self.space = kernel.space() if space is None else space
        self.workloads = _workloads(workloads, weights)
        self.check_on = () if check_on is None else _checked_only(check_on, self.workloads)
        self.arguments = arguments
        self.reference: Any = reference  # `engine` replaces a kernel with a `KernelReference`
        self.tolerance = tolerance
        self.ranges = ranges
        self.compare = compare
        self.needs = needs
        self.cache = cache
        self.name = name or kernel.name
        self.each = each
        self.space._on_axes.check_names(self.space.parameters, self.workloads[0].values)
        if isinstance(kernel, PythonKernel):
            self.space = kernel.widened(self)
        if clashes := self.space.parameters.keys() & self.workloads[0].values.keys():
            raise InputError(f"{min(clashes)} is both a parameter and a workload axis. Rename one.")
        self.metrics = Metrics(metrics, self.space.parameters, self.workloads)
        self.operations = operations
        self.operations_on(self.workloads[0])  # refuses a bad value now

    def operations_on(self, workload: Workload) -> float | None:
        if self.operations is None:
            return None
        count = call(self.operations, workload.values, "operations") if callable(self.operations) else self.operations
        if not (isinstance(count, Real) and 0 <= float(count) < math.inf):
            raise InputError(f"operations must be a number of at least 0, or a function that gives one, not {count!r}.")
        return float(count)

    def _settled(self, each: bool) -> "Job":
        """Return the job as it is tuned: without the configs that the rules on workload axes bar."""
        job, rules, default = copy.copy(self), self.space._on_axes, self.space.default
        job.each = self.each or each
        if not rules:
            return job
        broken = [(one.label, rules.broken(default, one.values)) for one in self.workloads if default is not None]
        barred = [(label, clause) for label, clause in broken if clause]
        is_allowed_on_some = len(barred) < len(broken)
        if default and barred and not (job.each and is_allowed_on_some):
            way = "Change one of them, or give each=True" if is_allowed_on_some else "Change one of them"
            raise InputError(f"the default ({default.label}) breaks {barred[0][1].label} on {barred[0][0]}. {way}.")
        job.space = self.space._narrowed(rules.over((one.values for one in self.workloads), on_all=not job.each))
        return job

    def _exact(self) -> "Job":
        """Return the job with the default's outputs as the only right ones, to the last bit."""
        if self.space.default is None:
            raise InputError(f"--exact compares each config with the default, and {self.name} has none. Give it one.")
        job = copy.copy(self)
        job.reference, job.compare, job.tolerance = None, None, (0, 0)
        return job

    def __repr__(self) -> str:
        return f"Job({self.name!r}, parameters={list(self.space.parameters)}, workloads={len(self.workloads)})"


def _checked_only(axes: Any, timed: Sequence[Workload]) -> tuple[Workload, ...]:
    """Return the workloads of `check_on`: the timed ones, with these axes' values in place of their own."""
    if isinstance(axes, tuple) and all(isinstance(each, Workload) for each in axes):
        return axes
    if not isinstance(axes, Mapping):
        raise InputError('check_on must map workload axes to their values, such as {"n": [513, 1000]}.')
    with placed("check_on"):
        points = expand(axes)
        if unknown := points[0].values.keys() - timed[0].values.keys():
            name = min(unknown)
            raise InputError(f"{name} is not a workload axis. {suggest(name, timed[0].values)}")
        others = {Workload(Config(each.values | points[0].values)) for each in timed}
        if len(others) * len(points) > MAX_WORKLOADS:
            raise InputError(f"with the other axes, it makes more than {MAX_WORKLOADS:,} workloads.")
    known = {each.label for each in timed}
    made = (
        Workload(Config(each.values | point.values))
        for each in sorted(others, key=lambda e: e.label)
        for point in points
    )
    return tuple(each for each in made if each.label not in known)


def _workloads(given: Any, weights: Weights | None) -> tuple[Workload, ...]:
    if given is None or isinstance(given, Mapping):
        return expand(given or {}, weights)
    given = tuple(islice(given, MAX_WORKLOADS + 1)) if isinstance(given, Iterable) else ()
    if given and all(isinstance(workload, Workload) for workload in given):
        return tuple(given)
    if not given or not all(isinstance(workload, Mapping) for workload in given):
        raise InputError(
            'workloads must map each axis to its values, such as {"n": [1024, 65536]}, or be a list of dictionaries.'
        )
    return listed(given, weights)
