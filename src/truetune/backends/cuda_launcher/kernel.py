"""A host function that launches CUDA kernels."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from truetune.backends.compiled import Flags, Name, PathLike, Source, SourceKernel
from truetune.backends.cuda_launcher.builder import GUARD, LibraryBuilder
from truetune.backends.cuda_launcher.call import LauncherUnit
from truetune.backends.gpus import GpuBackend
from truetune.cases.job import Job
from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Backend, Device, Runner
from truetune.core.config import Config
from truetune.core.errors import InputError, kind_of
from truetune.core.notices import Kind, Notice
from truetune.core.traits import Checking, Cutoff, Hosting, Sampling, Traits
from truetune.core.trial import Failure
from truetune.core.workload import Workload
from truetune.devices.cuda.versions import too_old_for
from truetune.keys.digest import digest
from truetune.toolchain.nvcc import Nvcc, find_nvcc

_BUILD_LIMIT_S = 300.0
_KEPT_OBJECT = re.compile(r"(?m)(?:^|\bstatic\s+)(CUtensorMap|cudaGraphExec_t)\b[\s*]*\w+\s*[=;,]")


class CudaLauncher(SourceKernel):
    """A host function in a file that nvcc builds. It gets device pointers and scalars, and may launch anything.

    A parameter is an argument of the function if that has one of its name. Otherwise it is a macro, or one of
    the template arguments in `name`.

    Args:
        path: the source file. It may have a `main`, which is never run.
        name: the function. In a template's arguments, as in `"gemm<float, TILE>"`, parameters and workload axes
            stand for their values.
        flags: nvcc's options, libraries such as `-lcublas`, and further source files; or a function of the
            parameters and axes that returns them.
        include: folders to search for headers.
        init: C++ statements that run once before a variant's first call, for what `main` would set up.
        keeps_addresses: the function holds on to its first call's pointers, as in a tensor map that it makes once.
            Each set of arrays then gets a copy of the variant, with statics of its own.
        compiler: the path of nvcc. By default `$CUDACXX`, else the toolkit's or that of NVIDIA's wheels.
    """

    def __init__(
        self,
        path: Source,
        name: Name,
        *,
        flags: Flags = (),
        include: PathLike | Iterable[PathLike] = (),
        init: str = "",
        keeps_addresses: bool = False,
        compiler: PathLike | None = None,
    ) -> None:
        super().__init__(path, name, flags, include)
        if not isinstance(init, str):
            raise InputError(f'init must be C++ statements, such as "cublasCreate(&handle);", not {kind_of(init)}.')
        if not isinstance(compiler, str | os.PathLike | None):
            raise InputError(f"compiler must be the path of nvcc, not {kind_of(compiler)}.")
        self.init, self.keeps_addresses = init, bool(keeps_addresses)
        self.compiler = self.base / compiler if compiler and os.sep in os.fspath(compiler) else compiler

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        return LauncherBackend(self, job, cases)


class LauncherBackend(GpuBackend):
    kind = "LauncherBackend"

    def __init__(self, kernel: CudaLauncher, job: Job, cases: Sequence[Case]) -> None:
        self._unit = LauncherUnit(kernel, job, cases, kernel.init)
        self._nvcc = Nvcc(find_nvcc(kernel.compiler))
        self._builder = LibraryBuilder(self._nvcc, self._unit)
        for case in cases:
            self._unit.call(self._unit.sample, case.workload)  # refuses an argument that cannot be passed
        self._keeps_addresses = kernel.keeps_addresses
        self.notices = [*self._unit.notices, *self._builder.outside.notices, *self._address_notices()]
        self.short_names = kernel.short_names()
        self.traits = Traits(
            hosting=Hosting(spare=True, gpus=1),
            checking=Checking(self._unit.verifies, validates=True),
            sampling=Sampling(placements=16),
            cutoff=Cutoff(0.05, setup_s=2.5),  # a first call loads its kernels, and perhaps a library's
        )

    def _address_notices(self) -> list[Notice]:
        if self._keeps_addresses:
            return [Notice(Kind.KEEPS_ADDRESSES)]
        kept = _KEPT_OBJECT.search(self._unit.sources.code())
        return [Notice(Kind.MAY_KEEP_ADDRESSES, kept=kept[1])] if kept else []

    def fingerprint(self) -> str:
        tools = self._nvcc.identify(), self._builder.outside.identity(), GUARD
        return digest(self._unit.fingerprint(), *tools, self._keeps_addresses)

    def toolchain(self) -> str:
        return self._nvcc.fingerprint

    def devices(self) -> list[Device]:
        if reason := too_old_for(self._nvcc.major, self._nvcc.command[0], "set CUDACXX to an older toolkit's nvcc"):
            raise InputError(reason)
        return super().devices()

    def launch(self, config: Config, workload: Workload) -> Any:
        return self._unit.places(config, workload)

    def build_key(self, config: Config, workload: Workload, device: Device) -> str:
        return self._unit.build_key(config, workload) + self._unit.call(config, workload)

    def build_limit_s(self, trial_timeout: float | None) -> float:
        return max(_BUILD_LIMIT_S, trial_timeout or 0.0)

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        return self._builder.build(config, workload, device.arch)

    def warm(self, device: Device) -> None:
        from truetune.backends.cuda_launcher.launcher import warm

        warm(device)

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]:
        from truetune.backends.cuda_launcher.launcher import open_runner

        return open_runner(device, case, self._keeps_addresses)
