"""Patching Inductor's timing, to race its candidates or to audit its picks. All these names are private to torch."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from pkgutil import resolve_name
from typing import Any

import torch

from truetune.core.notices import Kind, Notice
from truetune.core.patching import replaced
from truetune.integrations.inductor import candidates, wrappers
from truetune.integrations.triton import compiled
from truetune.integrations.triton.outcome import warn

_BENCHMARKING = "torch._inductor.runtime.benchmarking"
_KERNEL = "torch._inductor.runtime.triton_heuristics:CachingAutotuner"
_SELECTOR = "torch._inductor.select_algorithm:AlgorithmSelectorCache"
_ALSO_USED = (
    "torch._inductor.select_algorithm:AutotuneArgs.get_benchmark_tensors",
    "torch._inductor.select_algorithm:BenchmarkTensors.unpack",
)
_BY_GRAPH = "benchmark_gpu_with_cuda_graph"  # older releases have none
_KERNEL_FIELDS = "mutated_arg_names", "reset_to_zero_arg_names", "optimize_mem", "custom_kernel", "device_props"
_WRAPPERS: dict[tuple[str, str], Callable[..., Any]] = {
    (f"{_BENCHMARKING}:benchmarker", "benchmark_gpu"): wrappers.benchmark_gpu,
    (f"{_BENCHMARKING}:benchmarker", "benchmark_cpu"): wrappers.benchmark_cpu,
    (f"{_BENCHMARKING}:benchmarker", _BY_GRAPH): wrappers.benchmark_gpu,
    (_KERNEL, "bench"): wrappers.bench,
    (_KERNEL, "benchmark_all_configs"): wrappers.all_configs,
    (_KERNEL, "coordinate_descent_tuning"): wrappers.descend,
    (_SELECTOR, "benchmark_choices"): wrappers.all_choices,
}

_lock, _patches = threading.Lock(), ExitStack()


def patch_inductor() -> AbstractContextManager[Any]:
    """Have Inductor race its candidates with our timer, under `torch.compile` and AOTInductor.

    The configs of your own Triton kernels are checked as well, as under `autotune`.

    It holds from this call on. Used in a `with` statement, it is undone at the end. On a torch whose private names
    have moved, or no longer do what they did, it warns and Inductor keeps its own timer.
    """
    undo = patch_timing("race", "Inductor keeps its own timer")
    undo.enter_context(compiled.checking_plain_tuners())
    return undo


def patch_timing(purpose: str, consequence: str) -> ExitStack:
    """Patch Inductor until the returned stack is closed. Races and audits share the patches, and may end in any order.

    `purpose` is "race" or "audit". `consequence` is what a warning says if this release of torch cannot be patched.
    """
    undo = ExitStack()
    with _lock:
        if not wrappers.users.total():
            if missing := _missing():
                names = ", ".join(missing)
                warn(Notice(Kind.INDUCTOR_LACKS, consequence=consequence, version=torch.__version__, names=names))
                return undo
            for (owner, name), wrapper in _WRAPPERS.items():
                if hasattr(resolve_name(owner), name):
                    _patches.enter_context(_wrapped(resolve_name(owner), name, wrapper))
            if not _timing_reaches_us():
                _patches.close()
                warn(Notice(Kind.INDUCTOR_UNPATCHED, consequence=consequence, version=torch.__version__))
                return undo
        wrappers.users[purpose] += 1
    undo.callback(_release, purpose)
    return undo


def _release(purpose: str) -> None:
    with _lock:
        wrappers.users[purpose] -= 1
        if not wrappers.users.total():
            _patches.close()


def _missing() -> list[str]:
    missing = []
    for name in [*(f"{owner}.{name}" for owner, name in _WRAPPERS if name != _BY_GRAPH), *_ALSO_USED]:
        try:
            resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name.replace(":", "."))
    if missing:
        return missing
    known = resolve_name(_KERNEL).__init__.__code__.co_names
    return [f"CachingAutotuner.{name}" for name in _KERNEL_FIELDS if name not in known]


def _timing_reaches_us() -> bool:
    """Have Inductor time a trivial call, and return whether that reached the patched timer."""
    with suppress(Exception), candidates.collecting():
        timing = resolve_name(f"{_BENCHMARKING}:benchmarker").benchmark(id, (torch.empty(0, device="cpu"),), {})
        return isinstance(timing, candidates.KeptLaunch)
    return False


def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    original = getattr(owner, name)
    if isinstance(owner, type) and not hasattr(original, "__self__"):
        return replaced(owner, name, functools.partialmethod(_with_self, wrapper, original))
    return replaced(owner, name, functools.partial(wrapper, original))


def _with_self(self: Any, wrapper: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper(original, self, *args, **kwargs)
