"""All that we use of Triton beyond its documented interface. `require` says what a new release has moved."""

import functools
import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pkgutil import resolve_name
from typing import Any

import torch
import triton

from truetune.core.errors import InputError
from truetune.core.patching import replaced

_NAMES = (
    "triton:AsyncCompileMode",
    "triton:knobs.runtime.interpret",
    "triton:knobs.compilation.always_compile",
    "triton._C.libtriton:get_cache_invalidating_env_vars",
    "triton.compiler.compiler:CompiledKernel._init_handles",
    "triton.runtime:driver.set_active",
    "triton.runtime.autotuner:Autotuner._bench",
    "triton.runtime.cache:get_cache_manager",
    "triton.runtime.cache:triton_key",
    "triton.runtime.jit:JITFunction.create_binder",
)


@functools.cache
def require() -> None:
    missing = []
    for name in _NAMES:
        try:
            resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name.replace(":", "."))
    if missing:
        raise InputError(
            f"Triton {triton.__version__} has no {', '.join(missing)}. Use Triton 3.6, or upgrade truetune."
        )


def interpreting() -> bool:
    require()
    return bool(triton.knobs.runtime.interpret)


def always_compiles() -> bool:
    return bool(triton.knobs.compilation.always_compile)


def active_driver() -> Any:
    return triton.runtime.driver.active


def use_driver(driver: Any) -> None:
    triton.runtime.driver.set_active(driver)


def current_device() -> Any:
    """Return the device that Triton launches on."""
    return torch.device("cpu") if interpreting() else active_driver().get_active_torch_device()


def compiler_identity() -> tuple[str, list[Any]]:
    """Return Triton's hash of itself, and the environment variables that change what it compiles."""
    variables = resolve_name("triton._C.libtriton:get_cache_invalidating_env_vars")()
    return resolve_name("triton.runtime.cache:triton_key")(), sorted(variables.items())


def load(compiled: Any) -> None:
    """Load a compiled kernel onto the current device."""
    compiled._init_handles()


def prepare_backend(function: Any) -> None:
    """Have Triton set up its backend for a `triton.jit` function, so that the threads need not each do so."""
    _, _, _, backend, _ = function.device_caches[active_driver().get_current_device()]
    backend.hash()


def cache_entry(hash: str) -> Any:
    return resolve_name("triton.runtime.cache:get_cache_manager")(hash)


def lacks_in_cache(compile: Callable[[], object], name: str) -> bool:
    """Return whether a compile would have to run. It is stopped as soon as its key is known."""
    keys = []

    def note(key: str, *_: Any) -> None:
        keys.append(key)
        raise InterruptedError

    mode = triton.AsyncCompileMode(None)
    with suppress(Exception), replaced(mode, "submit", note), mode:  # the real compile reports the kernel's own errors
        compile()
    return any(
        not cache_entry(hashlib.sha256(key.encode()).hexdigest()).get_group(f"{name[:150]}.json") for key in keys
    )


def given_timer(tuner: Any) -> Any:
    """Return the user's `do_bench`. A tuner that Triton has run keeps Triton's default under the same name."""
    chosen = vars(tuner).get("do_bench") or tuner._do_bench
    return None if chosen is triton.testing.do_bench else chosen


def wrapped_timing(wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Wrap the method with which `triton.autotune` times one config."""
    tuner = resolve_name("triton.runtime.autotuner:Autotuner")
    return replaced(tuner, "_bench", wrap(tuner._bench))


def interpreter_builder() -> Any:
    """Return the object whose methods carry out each operation under Triton's interpreter."""
    return resolve_name("triton.runtime.interpreter:interpreter_builder")
