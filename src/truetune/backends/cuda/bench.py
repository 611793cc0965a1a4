"""Checking and timing CUDA kernels in this process."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truetune.backends.cuda.twin import DEADLINE_SYMBOL
from truetune.backends.loaded import Loaded
from truetune.backends.scalars import scalar_bytes
from truetune.core.arguments import Case, Role, Scalar
from truetune.core.backend import Artifact, Device, Passed, Runnable
from truetune.core.errors import InputError
from truetune.core.memory import Region
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.cuda.context import gpu_for
from truetune.devices.cuda.driver import as_candidate_failure, cu, ok
from truetune.devices.cuda.health import Health
from truetune.devices.cuda.launch import KernelLaunch, word
from truetune.devices.cuda.memory import DeviceMemory
from truetune.devices.cuda.timer import Timer, flush_bytes
from truetune.verify.checker import Checker

_OVERDUE = Failure(Status.TIMEOUT, "it ran past its limit.")


class Workshop:
    """What all benches on one GPU share."""

    def __init__(self, device: Device) -> None:
        gpu, self.stream = gpu_for(device), cu.CUstream(0)
        with as_candidate_failure():
            self.memory = DeviceMemory(gpu, self.stream)
            self.cold = Timer(gpu, self.stream, self.memory.allocate(flush_bytes(gpu)))
            self.hot = Timer(gpu, self.stream, None)
        self.health = Health(gpu, self.stream)


workshop = functools.cache(Workshop)


@dataclass
class _Module:
    handle: Any
    function: Any
    sizes: list[int]  # of the kernel's parameters

    def variable(self, symbol: str) -> Region:
        address, size = ok(cu.cuModuleGetGlobal(self.handle, symbol.encode()))
        return Region(int(address), size)


class CudaBench:
    def __init__(self, device: Device, case: Case, declared: Mapping[str, str]) -> None:
        self._shop, self._case, self._declared = workshop(device), case, declared
        self._passed = [each for each in case.arguments if each.parameter.role is not Role.CONSTANT]
        self._timer = self._shop.hot if case.hot else self._shop.cold
        self._modules = Loaded(self._load, lambda module: cu.cuModuleUnload(module.handle))
        self._run_before: set[str] = set()
        with as_candidate_failure():
            self._checker = Checker.for_case(self._shop.memory, case)
        self.tick, self.warnings = self._timer.tick, self._checker.warnings

    def check(self, variant: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        with as_candidate_failure():
            if variant.twin and self._is_overdue(variant, variant.twin, limit_s):
                return _OVERDUE
            (module,) = self._modules.get([variant.artifact])
            if misfit := self._misfit(module):
                if adopt:
                    raise InputError(misfit)
                return Failure(Status.LAUNCH_FAILED, misfit)
            launch = self._launch(module, variant)

            def run(limit_s: float) -> float:
                if (seconds := self._timer.once(launch, limit_s)) > limit_s:
                    raise CandidateError(_OVERDUE)
                return seconds

            self._run_before.add(variant.artifact.digest)
            return self._checker.check(run, limit_s, adopt)

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        with as_candidate_failure():
            modules, launches = self._modules.get([variant.artifact for variant in order]), {}
            for variant, module in zip(order, modules, strict=True):
                if variant.config not in launches:
                    launches[variant.config] = self._launch(module, variant)
                    if variant.artifact.digest not in self._run_before:
                        self._checker.restore()
                        self._timer.once(launches[variant.config], limit_s)
                        self._run_before.add(variant.artifact.digest)
            steps = [launches[variant.config] for variant in order]
            samples = self._shop.health.supervise(
                lambda: self._timer.time(steps, self._checker.restore, limit_s), self.warnings
            )
        self.warnings += self._timer.warnings
        return samples

    def _is_overdue(self, variant: Runnable, twin: Artifact, limit_s: float) -> bool:
        """Launch the twin, which stops itself at the limit. Its output and its time are never used."""
        module, memory = self._load(twin), self._shop.memory
        try:
            if self._misfit(module):
                return False
            deadline = module.variable(DEADLINE_SYMBOL)
            memory.upload(deadline, np.array([int(limit_s * 1e9), 0, 0], np.uint64))
            self._checker.restore()
            seconds = self._timer.once(self._launch(module, variant), limit_s)
            stopped = bool(memory.download(deadline).view(np.uint64)[2]) or seconds > limit_s
            if stopped:
                self._checker.repair()
            return stopped
        finally:
            cu.cuModuleUnload(module.handle)

    def _load(self, artifact: Artifact) -> _Module:
        details = artifact.details
        handle = ok(cu.cuModuleLoadData(artifact.code[: details["cubin_bytes"]]))
        function = ok(cu.cuModuleGetFunction(handle, details["symbol"].encode()))
        answers = (cu.cuFuncGetParamInfo(function, index) for index in itertools.count())
        module = _Module(handle, function, [each[2] for each in itertools.takewhile(lambda each: not each[0], answers)])
        for array in self._case.arrays:
            if array.role is Role.CONSTANT and array.data is not None:
                variable = module.variable(details["symbols"][f"&{array.name}"])
                if variable.size < array.data.size:
                    detail = f"its {array.name} holds {variable.size:,} bytes, but the job gives {array.data.size:,}."
                    raise CandidateError(Failure(Status.LAUNCH_FAILED, detail))
                self._shop.memory.upload(variable.part(0, array.data.size), array.data)
        self._run_before.discard(artifact.digest)
        return module

    def _arguments(self, module: _Module) -> list[bytes]:
        return [
            scalar_bytes(each, self._declared.get(each.name), size)
            if isinstance(each, Scalar)
            else word(self._checker.buffers[each.name].data.address)
            for each, size in zip(self._passed, module.sizes, strict=True)
        ]

    def _misfit(self, module: _Module) -> str:
        if len(module.sizes) != len(self._passed):
            names = ", ".join(each.name for each in self._passed)
            return f"the kernel takes {len(module.sizes)} arguments, but the job gives {len(self._passed)} ({names})."
        for each, value, size in zip(self._passed, self._arguments(module), module.sizes, strict=True):
            if len(value) != size:
                return f"the argument {each.name} has {len(value)} bytes, but the kernel takes {size} there."
        return ""

    def _launch(self, module: _Module, variant: Runnable) -> KernelLaunch:
        grid, block, shared_bytes = variant.launch
        allowed = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if shared_bytes > ok(cu.cuFuncGetAttribute(allowed, module.function)):
            ok(cu.cuFuncSetAttribute(module.function, allowed, shared_bytes))
        return KernelLaunch(module.function, self._arguments(module), self._shop.stream, grid, block, shared_bytes)
