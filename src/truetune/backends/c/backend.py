"""Building and running a C or C++ function."""

import os
import resource
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING

from truetune.backends.c.caller import caller
from truetune.backends.c.returned import is_plainly_void
from truetune.backends.compiled import SourceKernel, Unit
from truetune.backends.scalars import scalar_bytes
from truetune.cases.job import Job
from truetune.core.arguments import Case, Scalar, Shapes
from truetune.core.backend import Artifact, Backend, Device, Runner
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.traits import Building, Checking, Cutoff, Hosting, Sampling, Traits
from truetune.core.trial import Failure, Status
from truetune.core.workload import Workload
from truetune.devices.host.cpu import this_cpu
from truetune.keys.digest import digest
from truetune.toolchain.flags import definitions
from truetune.toolchain.host_compiler import Compiler
from truetune.toolchain.outside import Outside

if TYPE_CHECKING:
    from truetune.backends.c.launcher import CLauncher
    from truetune.devices.host.timer import NativeTimer


class HostKernel(SourceKernel):
    compiler: str | None
    language: str
    may_return = True


def _openmp_settings() -> object:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores, sorted(item for item in os.environ.items() if item[0].startswith(("OMP_", "GOMP_", "KMP_")))


class _CUnit(Unit):
    def _may_return(self, code: str, case: Case) -> bool:
        return not is_plainly_void(code, self.bare_name(self.sample, case.workload))


class CBackend(Backend):
    kind = "CBackend"
    _unit_type: type[Unit] = _CUnit
    _outside_type: type[Outside] = Outside

    def __init__(self, kernel: HostKernel, job: Job, cases: Sequence[Case]) -> None:
        self._unit = self._unit_type(kernel, job, cases)
        self._compiler = Compiler(kernel.compiler, kernel.language, base=kernel.base)
        self._shapes, self._tolerance = Shapes(cases), job.tolerance
        for case in cases:
            self._refuse_misfits(case)
        threaded = any("openmp" in flag.text for flags in self._unit.flag_lists for flag in flags)
        self._threading = _openmp_settings() if threaded else None
        self._outside = self._outside_type(self._compiler, self._unit.compiler_inputs())
        self.notices, self.short_names = [*self._unit.notices, *self._outside.notices], kernel.short_names()
        self.traits = Traits(
            Building(disturbs_timing=True, beside_checks=True),
            hosting=Hosting(imports=("truetune.backends.c.launcher",)),
            checking=Checking(self._unit.verifies or self._unit.returns, validates=True, returns=self._unit.returns),
            sampling=Sampling(resolution=0.02, placements=16),
            cutoff=Cutoff(0.4, setup_s=2.5),
        )

    def _refuse_misfits(self, case: Case) -> None:
        caller("", "", case.parameters)  # refuses an argument that C cannot be passed
        for each in case.arguments:
            if isinstance(each, Scalar):
                scalar_bytes(each, self._unit.declared_for(case).get(each.name))  # refuses an overflow

    def fingerprint(self) -> str:
        return digest(self._unit.fingerprint(), self._compiler.identify(), self._threading, self._outside.identity())

    def toolchain(self) -> str:
        return digest(self._compiler.fingerprint, self._outside.added_flags)

    def devices(self) -> list[Device]:
        return [this_cpu()]

    def screen(self, config: Config, workload: Workload, device: Device, built: Artifact | None) -> Failure | None:
        stack, _ = resource.getrlimit(resource.RLIMIT_STACK)
        frame = built.usage["stack_bytes"] if built else 0
        if 0 < stack < frame:
            return Failure(Status.SCREENED, f"it needs {frame:,} bytes of stack, and the system allows {stack:,}.")
        return None

    def build_key(self, config: Config, workload: Workload, device: Device) -> str:
        return self._unit.build_key(config, workload) + caller("", "", self._shapes[workload].parameters)

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        unit, sources = self._unit, self._unit.sources_for(config, workload)
        entry, main = unit.entry(config, workload), unit.sources.main
        source = caller(main.name, entry, self._shapes[workload].parameters, unit.returns)
        # Paths are relative to the snapshot's root, so that they are the same in every builder's binary.
        flags = [f"-iquote.{main.parent}", *definitions(unit.macros(config))]
        flags += [flag.spelled(".") for flag in unit.flags(config, workload)]
        flags += self._outside.run_paths
        library = self._compiler.build(source, flags, sources.unpack(), self._outside.variables("."))
        self._outside.files.refuse_if_edited()
        if library.crash:
            return Failure(Status.BUILD_FAILED, library.crash, may_be_outside=True)
        if library.code:
            return Artifact(digest(library.code), library.code, {"stack_bytes": library.stack_bytes})
        failure = unit.failure(library.log, ".")
        unit.refuse_if_uncallable(failure, config, workload)
        return failure

    def warm(self, device: Device) -> None:
        from truetune.backends.harness import load_harness

        load_harness(self._compiler)

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]:
        from truetune.backends.c.launcher import CLauncher

        return self._open(self._compiler, case, CLauncher)

    def _open(
        self, compiler: Compiler, case: Case, launcher_for: Callable[[Case, "NativeTimer"], "CLauncher"]
    ) -> AbstractContextManager[Runner]:
        """Open a runner. `compiler` builds the timer, so it is for C or C++ whatever the kernel's language."""
        from truetune.backends.c.launcher import timer_for
        from truetune.backends.c.runner import ReturningRunner
        from truetune.devices.host.memory import HostMemory
        from truetune.measure.runner import DeviceRunner

        timer = timer_for(compiler, case.hot)
        launcher = launcher_for(case, timer)
        if self.traits.checking.returns:
            return closing(ReturningRunner(launcher, timer, case, self._tolerance))
        if case.returned:
            raise InputError(
                f"the reference gives a value to return, but {self._unit.kernel.name} returns none. "
                "Mark each array that is written as tt.Out or tt.InOut."
            )
        return closing(DeviceRunner.for_case(HostMemory(), timer, launcher, case))
