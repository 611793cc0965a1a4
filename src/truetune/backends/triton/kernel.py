"""A Triton kernel in a job file, built and launched in workers."""

import functools
import inspect
import os
import runpy
import sys
from collections.abc import Callable, Container, Sequence
from importlib import import_module
from typing import Any

from truetune.backends.geometry import Shape
from truetune.backends.setup import Setup
from truetune.backends.triton import LAUNCH_OPTIONS
from truetune.backends.triton.backend import TritonBackend
from truetune.backends.triton.op import TritonOp
from truetune.cases.job import Job
from truetune.core.arguments import Case, Role
from truetune.core.backend import Backend
from truetune.core.calls import explain
from truetune.core.config import Config
from truetune.core.errors import InputError, suggest
from truetune.core.paths import locate
from truetune.space.space import Space
from truetune.toolchain.triton.kernels import constexpr_names, heuristics_of, innermost


class TritonKernel:
    """A `triton.jit` function. Parameters are its `constexpr` arguments, and options such as `num_warps`.

    The job's `arguments` are passed by name, arrays as torch tensors.

    Args:
        kernel: the function, with or without heuristics; or the path of the Python file that defines it.
        name: with a path, the function's name.
        grid: one to three numbers, or a function of the parameters and workload axes that it names.
        setup: a function of the parameters, axes and arguments that it names. It returns arguments that depend
            on the config. Making them is not timed.
    """

    def __init__(
        self, kernel: Any, name: str | None = None, *, grid: Shape, setup: Callable[..., Any] | None = None
    ) -> None:
        if isinstance(kernel, str | os.PathLike):
            kernel = defined_in(kernel, name)
        if hasattr(kernel, "configs"):
            kernel = kernel.fn
        if not hasattr(kernel, "arg_names"):
            raise InputError(f"TritonKernel takes a function made by triton.jit, not {kernel!r}.")
        self.kernel, self.grid, self.setup = kernel, grid, setup
        self.name: str = name or innermost(kernel).fn.__name__

    def space(self) -> Space:
        raise InputError("a job with a Triton kernel needs space=tt.Space(...).")

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        from truetune.backends.triton.identity import kernel_fingerprint

        setup = None if self.setup is None else Setup(self.setup, job, cases[0], adds=True)
        _check_names(self, job, cases[0], setup)
        op = TritonOp(self.kernel, functools.partial(as_tritons, self.kernel.arg_names), has_setup=bool(setup))
        at_run_time = _run_time_parameters(self.kernel, job.space)
        return TritonBackend(op, kernel_fingerprint(self.kernel), cases, self.grid, setup, at_run_time)


def defined_in(path: str | os.PathLike[str], name: str | None) -> Any:
    """Run a Python file, and return its Triton kernel of this name."""
    file = locate(path)
    if str(file.parent) not in sys.path:  # for good, as the workers import what it imports
        sys.path.append(str(file.parent))
    try:
        defined = runpy.run_path(str(file))
    except Exception as error:
        raise InputError(f"{file} cannot be run: {explain(error)}") from None
    kernels = {key: value for key, value in defined.items() if hasattr(value, "arg_names")}
    if name not in kernels:
        raise InputError(f"{file} has no Triton kernel named {name}. {suggest(str(name), kernels)}")
    return kernels[name]


def as_tritons(names: Container[str], config: Config) -> Any:
    """Return a job's config as a `triton.Config`. Options that it leaves out are left to the compiler."""
    settings = {name: value for name, value in config.items() if name in names or name in LAUNCH_OPTIONS}
    return import_module("triton").Config(settings, num_warps=None, num_stages=None, num_ctas=None)


def _run_time_parameters(kernel: Any, space: Space) -> list[str]:
    """Return the parameters that may reach an argument that is no `constexpr`. A heuristic may pass on any of them."""
    variables = set(kernel.arg_names) - constexpr_names(kernel)
    has_heuristic = any(name in variables for name, _ in heuristics_of(kernel))
    return [name for name in space.parameters if has_heuristic or name in variables]


def _check_names(kernel: TritonKernel, job: Job, case: Case, setup: Setup | None) -> None:
    takes, for_setup = kernel.kernel.arg_names, setup.names if setup else ()
    for each in case.parameters:
        if each.name not in (*takes, *for_setup) or each.role is Role.CONSTANT:
            raise InputError(f"{kernel.name} has no argument {each.name}. {suggest(each.name, takes)}")
        if each.role and each.name in takes and not hasattr(import_module("torch"), each.dtype):
            raise InputError(
                f"the argument {each.name} has the type {each.dtype}, which torch lacks. Pass its bits as integers."
            )
    for_grid = getattr(getattr(kernel.grid, "__code__", None), "co_varnames", ())
    for name in job.space.parameters:
        if name not in (*takes, *LAUNCH_OPTIONS, *for_grid, *for_setup):
            raise InputError(f"{kernel.name} has no argument {name}. {suggest(name, [*takes, *LAUNCH_OPTIONS])}")
    if setup:  # it may give any of the others
        return
    given = {*(each.name for each in case.arguments), *dict(heuristics_of(kernel.kernel)), *job.space.parameters}
    for name, parameter in inspect.signature(innermost(kernel.kernel).fn).parameters.items():
        if name not in given and parameter.default is parameter.empty:
            raise InputError(f"{kernel.name} takes {name}, which is neither among the arguments nor a parameter.")
