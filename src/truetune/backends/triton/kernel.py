"""A Triton kernel in a job file, built and launched in workers."""

import inspect
import os
import pickle
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from truetune.backends.cuda.gpus import require_gpus
from truetune.backends.cuda.kernel import Shape, dimensions
from truetune.backends.setup import Setup, with_arguments
from truetune.backends.triton import LAUNCH_OPTIONS
from truetune.cases.job import Job
from truetune.core.arguments import Case, Role, Shapes
from truetune.core.backend import Artifact, Backend, Device, Runner
from truetune.core.calls import explain, resolve
from truetune.core.config import Config
from truetune.core.energy import Meter
from truetune.core.errors import InputError, suggest
from truetune.core.paths import locate
from truetune.core.traits import Building, Checking, Counts, Cutoff, Hosting, Sampling, Traits
from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.workload import Workload
from truetune.keys.digest import digest
from truetune.resources.screen import launch_over_limit
from truetune.space.space import Space

_IMPORTS = "torch", "triton", "truetune.backends.triton.remote"
_GPU_IMPORTS = *_IMPORTS, "truetune.devices.torch.cuda", "truetune.toolchain.triton.internals:compiler_identity"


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
            kernel = _defined_in(kernel, name)
        if hasattr(kernel, "configs"):
            kernel = kernel.fn
        if not hasattr(kernel, "arg_names"):
            raise InputError(f"TritonKernel takes a function made by triton.jit, not {kernel!r}.")
        self.kernel, self.grid, self.setup = kernel, grid, setup
        while not inspect.isfunction(kernel):
            kernel = kernel.fn
        self.name: str = name or kernel.__name__

    def space(self) -> Space:
        raise InputError("a job with a Triton kernel needs space=tt.Space(...).")

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        return TritonBackend(self, job, cases)


def _defined_in(path: str | os.PathLike[str], name: str | None) -> Any:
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


class TritonBackend(Backend):
    kind = "TritonBackend"

    def __init__(self, kernel: TritonKernel, job: Job, cases: Sequence[Case]) -> None:
        from truetune.backends.triton.identity import kernel_fingerprint
        from truetune.toolchain.triton.internals import interpreting
        from truetune.workers.code_pickling import dumps

        self._packed, self._loaded = dumps(kernel.kernel), None
        self._grid: Shape | Callable[..., Any] = kernel.grid
        self._fingerprint, self._interpreted = kernel_fingerprint(kernel.kernel), interpreting()
        self._names = list(kernel.kernel.arg_names)
        self._shapes = Shapes(cases)
        self._setup = None if kernel.setup is None else Setup(kernel.setup, job, cases[0], adds=True)
        if self._setup:
            self._fingerprint = digest(self._fingerprint, self._setup.fingerprint)
        _check_names(kernel, job, cases[0], self._setup)
        verifies = any(array.role.is_output for case in cases for array in case.arrays)
        self.warnings = [] if verifies else ["No argument is a tt.Out or tt.InOut, so no output was checked."]
        self.traits = Traits(
            Building(cached=False, whole_config=True),
            Hosting(imports=_IMPORTS) if self._interpreted else Hosting(spare=True, gpus=1, imports=_GPU_IMPORTS),
            Checking(verifies, validates=True, launch_options=LAUNCH_OPTIONS),
            Sampling(Counts(2, 3, 5, 9), resolution=0.02) if self._interpreted else Sampling(placements=16),
            Cutoff(2.0 if self._interpreted else 1.0),  # a new worker needs seconds to import torch, so wait instead
        )

    def build_limit_s(self, trial_timeout: float | None) -> float:
        return super().build_limit_s(trial_timeout or 120.0)

    def _kernel(self) -> Any:
        self._loaded = self._loaded or pickle.loads(self._packed)
        return self._loaded

    def fingerprint(self) -> str:
        return self._fingerprint

    def set_up_by(self) -> Sequence[str]:
        return self._setup.names if self._setup else ()

    def devices(self) -> list[Device]:
        return [Device("Triton's interpreter")] if self._interpreted else require_gpus()

    def launch(self, config: Config, workload: Workload) -> tuple[int, ...]:
        return dimensions(resolve(self._grid, config | workload.values, "grid"), "grid")

    def screen(self, config: Config, workload: Workload, device: Device, built: Artifact | None) -> Failure | None:
        block, shared_bytes = (
            (32 * (config.get("num_warps") or 4), 1, 1),
            built.usage.get("shared_bytes", 0) if built else 0,
        )
        return launch_over_limit(device, self.launch(config, workload), block, shared_bytes)

    def build_key(self, config: Config, workload: Workload, device: Device) -> str:
        return config.key + workload.label

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        if self._interpreted:
            return Artifact(digest(config.key))
        from truetune.backends.triton.remote import compile_for

        case = self._shapes[workload]
        if self._setup:  # the compiler needs the types of what it makes
            try:
                case = with_arguments(case, self._setup.made(config, case, lambda each: 0))
            except CandidateError as error:
                return Failure(Status.BUILD_FAILED, f"on inputs of zeros, {error.failure.detail}")
        return compile_for(device, self._kernel(), case, self._settings(config))

    def _settings(self, config: Config) -> dict[str, Any]:
        return {name: value for name, value in config.items() if name in self._names or name in LAUNCH_OPTIONS}

    def warm(self, device: Device) -> None:
        from truetune.backends.triton.remote import use_device

        use_device(device)

    def free_bytes(self, device: Device) -> int | None:
        from truetune.backends.triton.remote import free_bytes

        return free_bytes()

    def meter(self, device: Device) -> Meter | None:
        from truetune.devices.energy import meter_for

        return meter_for(device)

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]:
        from truetune.backends.triton.remote import open_runner

        return open_runner(device, self._kernel(), case, self._settings, self._setup)


def _check_names(kernel: TritonKernel, job: Job, case: Case, setup: Setup | None) -> None:
    takes, inner, given = kernel.kernel.arg_names, kernel.kernel, {each.name for each in case.arguments}
    for each in case.parameters:
        if each.name not in (*takes, *(setup.names if setup else ())) or each.role is Role.CONSTANT:
            raise InputError(f"{kernel.name} has no argument {each.name}. {suggest(each.name, takes)}")
        if each.role and each.name in takes and not hasattr(import_module("torch"), each.dtype):
            raise InputError(
                f"the argument {each.name} has the type {each.dtype}, which torch lacks. Pass its bits as integers."
            )
    used = getattr(getattr(kernel.grid, "__code__", None), "co_varnames", ())
    used = (*used, *(setup.names if setup else ()))
    for name in job.space.parameters:
        if name not in (*takes, *LAUNCH_OPTIONS, *used):
            raise InputError(f"{kernel.name} has no argument {name}. {suggest(name, [*takes, *LAUNCH_OPTIONS])}")
    while not inspect.isfunction(inner):
        given, inner = given | set(getattr(inner, "values", ())), inner.fn
    for name, parameter in () if setup else inspect.signature(inner).parameters.items():
        if name not in given and name not in job.space.parameters and parameter.default is parameter.empty:
            raise InputError(f"{kernel.name} takes {name}, which is neither among the arguments nor a parameter.")
