"""An OpenCL C kernel."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from truetune.backends.compiled import Flags, Name, PathLike, Source, SourceKernel
from truetune.backends.geometry import Shape, dimensions
from truetune.backends.opencl.signature import OpenCLUnit
from truetune.cases.job import Job
from truetune.core.arguments import Case, Role, Shapes
from truetune.core.backend import Artifact, Backend, Device, Runner
from truetune.core.calls import call, resolve
from truetune.core.config import Config
from truetune.core.energy import Meter
from truetune.core.errors import InputError
from truetune.core.traits import Building, Checking, Cutoff, Hosting, Sampling, Traits
from truetune.core.trial import Failure, Status
from truetune.core.workload import Workload
from truetune.keys.digest import digest

if TYPE_CHECKING:
    from truetune.backends.opencl.compiler import OpenCLCompiler


class OpenCLKernel(SourceKernel):
    """A `__kernel` function, compiled by the device's OpenCL driver. Parameters are macros.

    `name`, `grid`, `block`, `shared_bytes` and `flags` are values, or functions of the parameters and workload
    axes that they name.

    Args:
        path: the source file, or a function of the parameters and axes that returns the source.
        name: the kernel.
        grid: work-groups, in one to three dimensions. The global size is `grid` times `block`.
        block: work-items of a work-group, likewise.
        shared_bytes: the size of the kernel's `__local` argument, or a list with the size of each. Such arguments
            take no place among the job's.
        flags: the driver's build options.
        include: folders to search for headers.
        setup: as for `CudaKernel`.
        platform: a number, or part of a name such as "nvidia" or "pocl". By default, any.
        device: a number, part of a name, "gpu" or "cpu". By default, a GPU if there is one.
    """

    suffix = ".cl"

    def __init__(
        self,
        path: Source,
        name: Name,
        *,
        grid: Shape,
        block: Shape,
        shared_bytes: Shape = 0,
        flags: Flags = (),
        include: PathLike | Iterable[PathLike] = (),
        setup: Callable[..., Mapping[str, Any]] | None = None,
        platform: int | str | None = None,
        device: int | str | None = None,
    ) -> None:
        super().__init__(path, name, flags, include)
        for what, choice in (("platform", platform), ("device", device)):
            if isinstance(choice, bool) or not isinstance(choice, int | str | None):
                raise InputError(f"{what} must be a number or part of a name, not {choice!r}.")
        self.grid, self.block, self.shared_bytes, self.setup = grid, block, shared_bytes, setup
        self.platform, self.device = platform, device

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        return OpenCLBackend(self, job, cases)


class OpenCLLaunch(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    local_bytes: tuple[int, ...]  # of each `__local` argument


class OpenCLBackend(Backend):
    kind = "OpenCLBackend"

    def __init__(self, kernel: OpenCLKernel, job: Job, cases: Sequence[Case]) -> None:
        if names := [each.name for case in cases for each in case.arrays if each.role is Role.CONSTANT]:
            raise InputError(f"the argument {names[0]} is a tt.Constant. For a __constant pointer, pass a bare array.")
        self._kernel, self._needs, self._shapes, self._setup = kernel, job.needs, Shapes(cases), None
        if kernel.setup is not None:
            from truetune.backends.setup import Setup

            self._setup = Setup(kernel.setup, job, cases[0], adds=False)
        self._unit = OpenCLUnit(kernel, job, cases, [kernel.grid, kernel.block, kernel.shared_bytes, kernel.setup])
        self._compiler: OpenCLCompiler | None = None
        self.notices, self.short_names = self._unit.notices, kernel.short_names()
        self.launch(self._unit.sample, cases[0].workload)  # refuses a bad grid or block before any build
        on_cpu = str(kernel.device).lower() == "cpu"
        with suppress(InputError):  # the head of a cluster need have no device
            on_cpu = bool(dict(self.devices()[0].limits)["is_cpu"])
        self.traits = Traits(
            Building(opens_gpu=not on_cpu, disturbs_timing=on_cpu, beside_checks=on_cpu),
            Hosting() if on_cpu else Hosting(spare=True, gpus=1),
            Checking(self._unit.verifies, validates=True),
            Sampling(resolution=0.02, placements=16) if on_cpu else Sampling(placements=16),
            Cutoff(0.4, setup_s=2.5) if on_cpu else Cutoff(setup_s=1.0),
        )

    def fingerprint(self) -> str:
        return digest(self._unit.fingerprint(), self.toolchain(), self._setup and self._setup.fingerprint)

    def toolchain(self) -> str:
        """Hash the variables that change how the driver builds or runs. Its version is already part of the device."""
        prefixes = "POCL_", "PYOPENCL_BUILD_OPTIONS", "AMD_OCL_BUILD_OPTIONS"
        chosen = [item for item in os.environ.items() if item[0].startswith(prefixes) and "CACHE" not in item[0]]
        return digest(sorted(chosen))

    def set_up_by(self) -> Sequence[str]:
        return self._setup.names if self._setup else ()

    def devices(self) -> list[Device]:
        from truetune.devices.opencl.devices import find_devices

        found = find_devices(self._kernel.platform, self._kernel.device)
        return [each for each in found if dict(each.limits)["is_cpu"] == dict(found[0].limits)["is_cpu"]]

    def launch(self, config: Config, workload: Workload) -> OpenCLLaunch:
        kernel, values = self._kernel, config | workload.values
        grid, block = (dimensions(resolve(getattr(kernel, each), values, each), each) for each in ("grid", "block"))
        given = resolve(kernel.shared_bytes, values, "shared_bytes")
        sizes = list(given) if isinstance(given, list | tuple) else [given]
        if not all(hasattr(size, "__index__") and size >= 0 for size in sizes):
            raise InputError(f"shared_bytes must be a whole number of bytes, or a list of them, not {given!r}.")
        if sizes == [0] and not callable(kernel.shared_bytes):  # the default: the kernel has no `__local` argument
            sizes = []
        return OpenCLLaunch(grid, block, tuple(map(int, sizes)))

    def screen(self, config: Config, workload: Workload, device: Device, built: Artifact | None) -> Failure | None:
        (grid, block, local_bytes), limits = self.launch(config, workload), dict(device.limits)
        if min(*grid, *block) < 1:
            return Failure(Status.SCREENED, f"its grid {grid} or its block {block} is empty.")
        if "local_bytes" not in limits:  # a dry run without a device
            return None
        needs = call(self._needs, config | workload.values, "needs") if self._needs else {}
        local = sum(local_bytes) + (built.usage["shared_bytes"] if built else 0)
        local = max(local, needs.get("shared_bytes", 0), needs.get("static_shared_bytes", 0))
        demands = [
            (max(math.prod(block), needs.get("threads", 0)), "work-items a work-group", limits["work_group_items"]),
            *((size, f"work-items along {x}", limits[f"items_{x}"]) for x, size in zip("xyz", block, strict=True)),
            (local, "bytes of local memory", limits["local_bytes"]),
        ]
        if built and not limits["is_nvidia"]:  # that driver says 256 even of kernels that it runs with 1,024
            demands.append((math.prod(block), "work-items a work-group of this kernel", built.details["most_items"]))
        for need, what, limit in demands:
            if need > limit:
                return Failure(Status.SCREENED, f"it needs {need:,} {what}, and the device allows {limit:,}.")
        return None

    def build_key(self, config: Config, workload: Workload, device: Device) -> str:
        return self._unit.build_key(config, workload)

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        return self._compiler_for(device).build(config, self._shapes[workload], self.launch(config, workload))

    def warm(self, device: Device) -> None:
        from truetune.backends.opencl.launcher import instruments

        instruments(device)

    def free_bytes(self, device: Device) -> int | None:
        """OpenCL does not say what is free, so count on half of the device."""
        from truetune.devices.opencl.context import context_for

        context = context_for(device)
        return None if context.is_cpu else context.handle.global_mem_size // 2

    def meter(self, device: Device) -> Meter | None:
        from truetune.devices.energy import meter_for

        return meter_for(device)

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]:
        from truetune.backends.opencl.launcher import open_runner

        return open_runner(device, self._compiler_for(device), case, self._setup)

    def _compiler_for(self, device: Device) -> "OpenCLCompiler":
        """Only workers call this, so the backend holds none when it is pickled."""
        from truetune.backends.opencl.compiler import compiler_for

        self._compiler = self._compiler or compiler_for(self._unit, device)
        return self._compiler
