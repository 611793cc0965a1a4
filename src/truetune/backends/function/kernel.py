"""A Python function, or several that compete, run in workers."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from truetune.backends.function.compilers import pause_in_compilers
from truetune.backends.function.implementations import Implementations
from truetune.cases import sides
from truetune.cases.arrays import gpus_go_through_torch
from truetune.cases.inputs import given_names
from truetune.cases.job import Job, PythonKernel
from truetune.cases.settings import Settings
from truetune.core.arguments import Case, Scalar, Shapes
from truetune.core.backend import NO_CODE, Artifact, Backend, Device, Runner
from truetune.core.config import Config
from truetune.core.dtypes import FOREIGN
from truetune.core.energy import Meter
from truetune.core.errors import InputError
from truetune.core.imports import FRAMEWORKS, import_ahead
from truetune.core.traits import Building, Checking, Cutoff, Hosting, Sampling, Traits
from truetune.core.trial import CandidateError
from truetune.core.users_code import users_file
from truetune.core.workload import Workload
from truetune.devices.cuda.devices import find_gpus, free_memory
from truetune.devices.host.cpu import this_cpu
from truetune.keys.digest import digest
from truetune.keys.reach import Reach
from truetune.space.space import Space
from truetune.workers import pausing, reads
from truetune.workers.packed import Packed

if TYPE_CHECKING:
    from truetune.devices.call_timer import CallTimer

_CONTEXT_BYTES = 1 << 30  # that a builder takes on a GPU, besides its arrays
_BUILD_LIMIT_S = 900.0


class Function(PythonKernel):
    """A function that takes arguments, parameters and workload axes by name, and makes any number of launches.

    It returns its outputs (an array, or a tuple or dictionary of them), or writes those marked `Out` and `InOut`.

    Args:
        function: the function, or a dictionary of several by name. Those compete through the parameter
            `implementation`, whose default is the first.
        setup: a function of the same names, which returns further arguments by name. It runs before each call, untimed.
        backward: whether torch's backward is timed with the call. Gradients are checked either way.
    """

    def __init__(
        self,
        function: Callable[..., Any] | Mapping[str, Callable[..., Any]],
        *,
        setup: Callable[..., Mapping[str, Any]] | None = None,
        backward: bool = False,
    ) -> None:
        self.times_backward = bool(backward)
        self.implementations = Implementations(function, setup)
        self.name = self.implementations.name

    def space(self) -> Space:
        return Space({}, default={})

    def widened(self, job: Job) -> Space:
        return self.implementations.widened(job.space, lambda: given_names(job))

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        return FunctionBackend(self.implementations, job, cases, self.times_backward)


class FunctionBackend(Backend):
    kind = "FunctionBackend"

    def __init__(self, implementations: Implementations, job: Job, cases: Sequence[Case], times_backward: bool) -> None:
        self._times_backward = times_backward
        self.notices = implementations.check_names(job.space, cases[0])
        self._parameters = implementations.parameters_taken(job.space)
        self._on_gpu = any(array.origin.on_gpu for case in cases for array in case.arrays)
        self._tolerance, self._has_reference = job.tolerance, bool(job.reference)
        self._packed = Packed(implementations, implementations.functions)
        objects = [each.value for case in cases for each in case.arguments if isinstance(each, Scalar)]
        origins = sorted({(array.name, *array.origin) for case in cases for array in case.arrays})
        code = [implementations.by_name, implementations.setup, objects]
        with reads.ignored():  # it reads every module beside a file, whether that is used or not
            own = Reach(code)
            reach = Reach([*code, job.compare]) if job.compare else own
        libraries = reach.packages | {library for _, library, *_ in origins}
        self._settings = Settings.current(reach.names, libraries)
        self._shapes = Shapes(cases)  # a worker loads them after the settings, which their scalars may need
        self._imports = [e for e in sorted(reach.imports) if e in sys.modules and not users_file(sys.modules[e])]
        self._source = digest(own.fingerprint, origins, self._settings.key(), times_backward)
        self._fingerprint = digest(self._source, reach.fingerprint, job.tolerance)
        builders = _affordable_builders(cases) if self._on_gpu else None
        # With only two configs, a builder would not finish before the measuring worker had compiled them itself.
        compiles = reach.may_compile and (job.space.size or 3) > 2 and builders != 0
        self._settings.job = self._fingerprint if compiles else ""
        imports = _preloaded(libraries, {each.layout.dtype for case in cases for each in case.arrays}, self._on_gpu)
        self.traits = Traits(
            Building(
                gives="a warm cache" if compiles else "nothing",
                most=builders,
                opens_gpu=self._on_gpu,
                disturbs_timing=compiles and not self._on_gpu,
                whole_config=True,
            ),
            Hosting(spare=self._on_gpu, gpus=1 if self._on_gpu else 0, imports=imports),
            Checking(validates=True),
            Sampling(placements=16, resolution=0.005 if self._on_gpu else 0.02),
            Cutoff(1.0, setup_s=2.5),  # a new worker needs seconds to import a framework, so wait instead
        )

    @cached_property
    def _implementations(self) -> Implementations:
        self._settings.load_operators()
        loaded: Implementations = self._packed.value
        return loaded

    def fingerprint(self) -> str:
        return self._fingerprint

    def source_fingerprint(self) -> str:
        return self._source

    def devices(self) -> list[Device]:
        if not self._on_gpu:
            return [this_cpu()]
        if gpus_go_through_torch():
            from truetune.backends.function.through_torch import torch_gpus

            return torch_gpus()
        if found := find_gpus():
            return found
        raise InputError("the arguments are on a GPU, but no NVIDIA GPU was found. Install truetune[cuda].")

    def launch(self, config: Config, workload: Workload) -> Any:
        return sorted((name, value) for name, value in config.items() if name in self._parameters)

    def build_key(self, config: Config, workload: Workload, device: Device) -> str:
        return config.key + workload.label

    def build_limit_s(self, trial_timeout: float | None) -> float:
        return _BUILD_LIMIT_S

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact:
        """Call the function once on zeros, which leaves what it compiles in its libraries' caches on disk."""
        from truetune.backends.function.runner import call_on_zeros

        try:
            call_on_zeros(self._implementations, self._settings, config, self._shapes[workload], device)
        except Exception as error:  # the check meets the same error, and reports it
            if isinstance(error, CandidateError) and error.fatal:
                raise  # this builder could launch nothing more
        return NO_CODE

    def warm(self, device: Device) -> None:
        """Do what would hold up the first call, such as the function's own imports that the caller has made too."""
        timer = _open_device(device)
        if pausing.own:
            pause_in_compilers(pausing.own, timer.finish)
        _ = self._implementations
        import_ahead(self._imports)
        warm_without_a_job(device)

    def free_bytes(self, device: Device) -> int | None:
        return free_memory(device) if self._on_gpu else None

    def meter(self, device: Device) -> Meter | None:
        from truetune.devices.energy import meter_for

        return meter_for(device)

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]:
        from truetune.backends.function.runner import open_runner

        return open_runner(
            self._implementations,
            self._settings,
            self._tolerance,
            self._has_reference,
            self._times_backward,
            case,
            device,
        )


def _preloaded(libraries: set[str], types: set[str], on_gpu: bool) -> tuple[str, ...]:
    """Return what the server imports for a function that uses these libraries, on arrays of these types."""
    names = [name for name in FRAMEWORKS if name in libraries]
    if FOREIGN & (types - {"bfloat16"} if on_gpu else types):
        names.append("ml_dtypes")
    if on_gpu:
        names += ["truetune.devices.cuda.memory", "truetune.devices.cuda.streams", "pynvml"]
    if on_gpu and {"torch", "triton"} <= libraries:
        names.append("truetune.toolchain.triton.internals:compiler_identity")
    elif on_gpu and "torch" in libraries:
        names.append(f"{__name__}:_hash_triton")
    return (*names, "truetune.backends.function.runner")


def _hash_triton() -> None:
    """Have the server hash Triton once for all workers, if it has imported Triton for a file that only they run."""
    if "triton" in sys.modules:
        from truetune.toolchain.triton.internals import compiler_identity

        compiler_identity()


def _open_device(device: Device) -> "CallTimer":
    from truetune.devices.call_timer import instruments

    return instruments(device, False)[1]


def warm_without_a_job(device: Device) -> None:
    """Do the part of `FunctionBackend.warm` that needs none of the user's code."""
    _open_device(device)
    _start_libraries(device)
    sides.watch_ahead()


def _start_libraries(device: Device) -> None:
    """Have torch and Triton do what they put off until their first launch, such as Triton's hashing of its files."""
    if not device.arch:
        return
    with suppress(Exception):  # the call meets the same error, and reports it
        if torch := sys.modules.get("torch"):
            torch.zeros(1, device="cuda")
        if "triton" in sys.modules:
            from truetune.toolchain.triton.internals import start_compiler

            start_compiler()


def _affordable_builders(cases: Sequence[Case]) -> int:
    """Return how many builders fit in a third of the GPU's free memory. A single builder may take half."""
    free = next((free_memory(each) for each in find_gpus()), None)
    if free is None:
        return 1
    largest = max(case.nbytes for case in cases)
    fewest = 1 if 2 * largest < free // 2 else 0
    return max(fewest, free // 3 // (_CONTEXT_BYTES + 3 * largest))
