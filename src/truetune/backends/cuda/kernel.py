"""A CUDA C++ kernel."""

import copy
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from truetune.backends.compiled import Flags, Name, PathLike, Source, SourceKernel, Unit
from truetune.backends.cuda.compiler import artifact_of, build_twin, compile_variant
from truetune.backends.cuda.headers import header_versions, implicit_types
from truetune.backends.geometry import Shape, dimensions
from truetune.backends.gpus import GpuBackend
from truetune.cases.job import Job
from truetune.core.arguments import Case, Role
from truetune.core.backend import Artifact, Backend, Device, Runnable, Runner, StopsItself
from truetune.core.calls import resolve
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.traits import Checking, Cutoff, Hosting, Sampling, Traits
from truetune.core.trial import Failure
from truetune.core.workload import Workload
from truetune.devices.cuda import nvrtc
from truetune.keys.digest import digest
from truetune.resources.screen import launch_over_limit, with_occupancy
from truetune.toolchain.sources import Sources

_BUILDS_TO_PRECOMPILE = 3  # for each core: a precompiled header costs one build, and saves over half of each
_HOST_CODE_ADVICE = "tt.CudaKernel builds device code only. For a file with host code, use tt.CudaLauncher."


class CudaKernel(SourceKernel):
    """A `__global__` function, compiled by NVRTC. Parameters are macros.

    `name`, `grid`, `block`, `shared_bytes`, `cooperative` and `flags` are values, or functions of the parameters
    and workload axes that they name.

    Args:
        path: the source file, or a function of the parameters and axes that returns the source.
        name: the kernel. In a template's arguments, as in `"scan<float, TILE>"`, parameters and workload axes
            stand for their values.
        grid: blocks, in one to three dimensions.
        block: threads of a block, likewise.
        shared_bytes: dynamic shared memory for each block.
        cooperative: launch all blocks at once, as `grid.sync()` needs.
        flags: NVRTC's options.
        include: folders to search for headers. CUDA's and CCCL's are always found.
        setup: a function of the parameters, axes and arguments that it names. It returns arguments that depend
            on the config. They take the places of the job's own, and making them is not timed.
    """

    def __init__(
        self,
        path: Source,
        name: Name,
        *,
        grid: Shape,
        block: Shape,
        shared_bytes: int | Callable[..., int] = 0,
        flags: Flags = (),
        include: PathLike | Iterable[PathLike] = (),
        setup: Callable[..., Mapping[str, Any]] | None = None,
        cooperative: bool | Callable[..., bool] = False,
    ) -> None:
        super().__init__(path, name, flags, include)
        self.grid, self.block, self.shared_bytes = grid, block, shared_bytes
        self.setup, self.cooperative = setup, cooperative

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        return CudaBackend(self, job, cases)


class Geometry(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    cooperative: bool = False


def _nvrtc_options(code: str, is_generated: bool) -> list[str]:
    """Return the options that a source needs, or that speed up its build."""
    options = []
    # NVRTC can skip its declarations of textures and the runtime, which are much of a small kernel's build.
    is_plain = not is_generated and not re.search(r"#\s*include\s*<|cuda[A-Z]|\b(?:tex|surf)\w*\s*[<(]|<<<", code)
    if is_plain and nvrtc.version() >= (12, 4):
        options.append("-minimal")
    # The driver's header declares host functions, which NVRTC refuses unless it may take them for the device's.
    if re.search(r'#\s*include\s*[<"]cuda(?:Typedefs)?\.h', code):
        options.append("-default-device")
    return options


def _is_about_host_code(log: str, has_host_code: bool) -> bool:
    return "not allowed in JIT mode" in log or (has_host_code and "static assertion failed" not in log)


def _needs_working_folder(sources: Sources) -> bool:
    """Return whether a header in quotes lies only in the working folder, where NVRTC by itself would find it."""
    quoted = re.findall(r'#\s*include\s*"([^"]+)"', sources.code())
    return any(map(os.path.isfile, sources.elsewhere.intersection(quoted)))


class CudaBackend(GpuBackend, StopsItself):
    kind = "CudaBackend"

    def __init__(self, kernel: CudaKernel, job: Job, cases: Sequence[Case]) -> None:
        self._setup = None
        if kernel.setup is not None:
            from truetune.backends.setup import Setup

            self._setup = Setup(kernel.setup, job, cases[0], adds=False)
        settings = kernel.grid, kernel.block, kernel.shared_bytes, kernel.cooperative, kernel.setup
        self._unit = Unit(kernel, job, cases, settings)
        if _needs_working_folder(self._unit.sources):
            kernel = copy.copy(kernel)
            kernel.include = [*kernel.include, Path.cwd()]
            self._unit = Unit(kernel, job, cases, settings)
        self._kernel = kernel
        self._constants = sorted(
            {f"&{each.name}" for case in cases for each in case.arrays if each.role is Role.CONSTANT}
        )
        builds = job.space.size or math.inf
        self._precompile = builds >= _BUILDS_TO_PRECOMPILE * (os.cpu_count() or 1) and not callable(kernel.flags)
        code = self._unit.sources.code()
        self._options = _nvrtc_options(code, bool(kernel.generator))
        self._declarations = implicit_types(code, job.space.parameters)
        self._has_host_code = bool(re.search(r"<<<|\bint\s+main\s*\(", self._unit.sources.own_code()))
        self.notices, self.short_names = self._unit.notices, kernel.short_names()
        self.traits = Traits(
            hosting=Hosting(spare=True, gpus=1, imports=("truetune.backends.cuda.launcher", "pynvml")),
            checking=Checking(self._unit.verifies, validates=True),
            sampling=Sampling(placements=16),
            cutoff=Cutoff(setup_s=0.25),
        )
        self.launch(self._unit.sample, cases[0].workload)  # refuses a bad grid or block before any build

    def fingerprint(self) -> str:
        setup = [self._setup.fingerprint] if self._setup else []
        return digest(self._unit.fingerprint(), nvrtc.version(), header_versions(), *setup)

    def toolchain(self) -> str:
        return digest(nvrtc.version(), header_versions())

    def set_up_by(self) -> Sequence[str]:
        return self._setup.names if self._setup else ()

    def launch(self, config: Config, workload: Workload) -> Geometry:
        kernel, values = self._kernel, config | workload.values
        grid, block = (dimensions(resolve(getattr(kernel, each), values, each), each) for each in ("grid", "block"))
        shared_bytes = resolve(kernel.shared_bytes, values, "shared_bytes")
        if not hasattr(shared_bytes, "__index__") or shared_bytes < 0:
            raise InputError(f"shared_bytes must be a whole number of bytes, not {shared_bytes!r}.")
        return Geometry(grid, block, int(shared_bytes), bool(resolve(kernel.cooperative, values, "cooperative")))

    def screen(self, config: Config, workload: Workload, device: Device, built: Artifact | None) -> Failure | None:
        grid, block, shared_bytes, _ = self.launch(config, workload)
        usage = built.usage if built else {"shared_bytes": 0, "registers": 0}
        return launch_over_limit(device, grid, block, shared_bytes + usage["shared_bytes"], usage["registers"])

    def usage(self, built: Artifact, launch: Geometry, device: Device) -> Mapping[str, int]:
        return with_occupancy(built.usage, device, math.prod(launch.block), launch.shared_bytes)

    def build_key(self, config: Config, workload: Workload, device: Device) -> str:
        return digest(self._unit.build_key(config, workload), self._constants, nvrtc.architecture(device.arch))

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        unit, sources = self._unit, self._unit.sources_for(config, workload)
        entry, main, root = unit.entry(config, workload), sources.main, str(sources.unpack())
        flags = [f"-I{root}{main.parent}", *(flag.spelled(root) for flag in unit.flags(config, workload))]
        if not any(flag.startswith(("-arch", "--gpu-architecture")) for flag in flags):
            flags.append(f"-arch={nvrtc.architecture(device.arch)}")
        flags += self._options
        names = [entry, *self._constants]
        compiled = compile_variant(sources, unit.macros(config), flags, names, self._precompile, self._declarations)
        if compiled.cubin:
            return artifact_of(compiled, entry)
        failure = unit.failure(compiled.log, root)
        if _is_about_host_code(compiled.log, self._has_host_code):
            cause = failure.detail.partition(" Consider ")[0].rstrip(".")
            return replace(failure, detail=f"{cause}. {_HOST_CODE_ADVICE}")
        if config == unit.sample and failure.detail.startswith(("__nv_name_map", "nvrtc: error")):
            cause = failure.detail.partition("error: ")[2]
            raise InputError(f"{main.name} cannot be built for {', '.join(names).replace('&', '')}: {cause}.")
        return failure

    def twin(self, runnable: Runnable, device: Device) -> Artifact | None:
        if runnable.launch.cooperative:  # a block that stopped early would leave the others waiting
            return None
        return build_twin(runnable.artifact, math.prod(runnable.launch.block))

    def warm(self, device: Device) -> None:
        from truetune.devices.cuda.context import gpu_for
        from truetune.devices.cuda.nvml import monitor

        with ThreadPoolExecutor(1) as thread:  # the driver starts while NumPy and NVML load
            starting = thread.submit(gpu_for, device)
            from truetune.backends.cuda.launcher import instruments

            monitor(device.uuid)
            starting.result()
        instruments(device)

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]:
        from truetune.backends.cuda.launcher import open_runner

        return open_runner(device, case, self._unit.declared_for(case), self._setup)
