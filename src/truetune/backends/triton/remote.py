"""What the workers of a job with a Triton kernel do."""

import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from truetune.backends.triton.access import read_access
from truetune.backends.triton.call import view
from truetune.backends.triton.compiling import AbsentDriver, artifact_of, as_candidate_failure, failure_of
from truetune.backends.triton.platform import Timing, current_device, instruments, interpreting
from truetune.core.arguments import Array, Case, Scalar
from truetune.core.backend import Artifact, Device, Passed, Runnable, Runner
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.memory import Memory
from truetune.core.trial import Failure, Status
from truetune.verify.checker import Checker


def _arguments(case: Case, tensor: Callable[[Array], Any]) -> dict[str, Any]:
    return {
        each.name: getattr(each.value, "item", lambda each=each: each.value)()
        if isinstance(each, Scalar)
        else tensor(each)
        for each in case.arguments
    }


def compile_for(device: Device, kernel: Any, case: Case, settings: Mapping[str, Any]) -> Artifact | Failure:
    """Return the files that Triton's cache holds for a config."""

    def empty(array: Array) -> Any:
        layout = array.layout
        return torch.empty_strided(layout.shape, layout.strides, dtype=getattr(torch, layout.dtype), device="meta")

    triton.runtime.driver.set_active(AbsentDriver(GPUTarget("cuda", int(device.arch.replace(".", "")), 32)))
    try:
        compiled = kernel.run(grid=(1,), warmup=True, **_arguments(case, empty), **settings)
    except Exception as error:
        return failure_of(error, Status.BUILD_FAILED)
    files = {name: Path(path).read_bytes() for name, path in compiled.metadata_group.items()}
    rtol = read_access(compiled.asm.get("ttir", ""), 0).rtol
    return artifact_of(compiled, pickle.dumps(files), {"hash": compiled.hash, "rtol": rtol})


def _install(artifact: Artifact) -> None:
    """Put a builder's files in this machine's Triton cache, so that the launch finds them."""
    files, cache = pickle.loads(artifact.code), get_cache_manager(artifact.details["hash"])
    index = next(name for name in files if name.endswith(".json"))
    if not cache.get_group(index):
        cache.put_group(index, {name: cache.put(data, name) for name, data in files.items()})


def use_device(device: Device) -> Any:
    if not interpreting():
        if not torch.cuda.is_available():
            raise InputError("torch cannot use the GPU. Install a CUDA build of torch.")
        torch.cuda.set_device(device.index)
        torch.cuda.synchronize()
    return current_device()


@contextmanager
def open_bench(
    device: Device, kernel: Any, case: Case, settings: Callable[[Config], Mapping[str, Any]]
) -> Iterator[Runner]:
    with ExitStack() as stack:
        with _in_memory():
            memory, timer = stack.enter_context(instruments(use_device(device), hot=case.hot))
            bench = _Bench(kernel, case, settings, memory, timer)
        yield bench


@contextmanager
def _in_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(
            "the device has too little free memory for copies of the job's arrays. Free some, or shrink them."
        ) from None


class _Bench:
    def __init__(
        self, kernel: Any, case: Case, settings: Callable[[Config], Mapping[str, Any]], memory: Memory, timer: Timing
    ) -> None:
        self._kernel, self._settings, self._timer, self._device = kernel, settings, timer, current_device()
        self._checker = Checker.for_case(memory, case)
        self._arguments = _arguments(case, lambda array: view(self._checker.buffers[array.name].data, array.layout))
        self._launches: dict[Config, Callable[[], Any]] = {}
        self.tick, self.warnings = timer.tick, self._checker.warnings

    def _launch(self, variant: Runnable) -> Callable[[], Any]:
        if variant.config not in self._launches:
            run = functools.partial(
                self._kernel.run, grid=variant.launch, **self._arguments, **self._settings(variant.config)
            )
            if not interpreting():
                _install(variant.artifact)
                run(warmup=True)._init_handles()
            self._launches[variant.config] = functools.partial(run, warmup=False)
        return self._launches[variant.config]

    def check(self, variant: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        with _in_memory(), as_candidate_failure(self._device):
            launch = self._launch(variant)
            self._checker.allow(variant.artifact.details.get("rtol", 0.0))
            return self._checker.check(functools.partial(self._timer.once, launch), limit_s, adopt)

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        with _in_memory(), as_candidate_failure(self._device):
            for variant in order:
                if variant.config not in self._launches:  # its first launch must not wait behind a gate
                    self._checker.restore()
                    self._timer.once(self._launch(variant), limit_s)
            return self._timer.time([self._launch(variant) for variant in order], self._checker.restore, limit_s)
