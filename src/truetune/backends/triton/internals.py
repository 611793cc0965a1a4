"""All that we use of Triton beyond its documented interface. `require` says what a new release has moved."""

import functools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pkgutil import resolve_name
from typing import Any

import torch
import triton

from truetune.core.errors import InputError
from truetune.core.patching import replaced

_OLDEST, _NEWEST = (3, 4), (3, 9)
_NAMES = (
    "triton:knobs.runtime.interpret",
    "triton:knobs.compilation.always_compile",
    "triton._C.libtriton:get_cache_invalidating_env_vars",
    "triton.compiler.compiler:ASTSource.make_ir",
    "triton.compiler.compiler:CompiledKernel._init_handles",
    "triton.runtime:driver.set_active",
    "triton.runtime.autotuner:Autotuner._bench",
    "triton.runtime.cache:get_cache_manager",
    "triton.runtime.jit:JITFunction.create_binder",
)
_probing = threading.Lock()


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))


def _own_hash() -> str:
    return f"triton.{'compiler.compiler' if version() < (3, 5) else 'runtime.cache'}:triton_key"


@functools.cache
def require() -> None:
    """Refuse a Triton that is too old, or that lacks a name which we use."""
    supported = "truetune works with Triton {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
    if version() < _OLDEST:
        raise InputError(f"Triton {triton.__version__} is too old: {supported}. Upgrade to torch 2.8 or later.")
    missing = []
    for name in (*_NAMES, _own_hash()):
        try:
            resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name.replace(":", "."))
    if missing:
        raise InputError(
            f"Triton {triton.__version__} has no {', '.join(missing)}: {supported}. Use one, or upgrade truetune."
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
    return resolve_name(_own_hash())(), sorted(variables.items())


def load(compiled: Any) -> None:
    """Load a compiled kernel onto the current device."""
    (compiled.result() if hasattr(compiled, "future") else compiled)._init_handles()  # under `AsyncCompileMode`


def prepare_backend(function: Any) -> None:
    """Have Triton set up its backend for a `triton.jit` function, so that the threads need not each do so."""
    *_, backend, _ = function.device_caches[active_driver().get_current_device()]
    backend.hash()


def prepare_binding(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Have Triton sort a call's arguments once. The first time, it imports modules for that."""
    *_, bind = function.device_caches[active_driver().get_current_device()]
    bind(*args, **kwargs)


def constant_names(function: Any) -> set[str]:
    return {each.name for each in function.params if each.is_constexpr}


class _Forgetful(dict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def tell_equal_values_apart(function: Any) -> None:
    """Drop the shortcut by which Triton, from 3.5 on, runs the kernel compiled for a constant 1.0 when given 1."""
    device = active_driver().get_current_device()
    kernels, *shortcuts, target, backend, bind = function.device_caches[device]
    function.device_caches[device] = kernels, *(_Forgetful() for _ in shortcuts), target, backend, bind


def cache_entry(hash: str) -> Any:
    return resolve_name("triton.runtime.cache:get_cache_manager")(hash)


def lacks_in_cache(compile: Callable[[], object], function: Any) -> bool:
    """Return whether a compile of a `triton.jit` function would have to run. It is stopped before it makes any IR."""
    stopped, asker = [], threading.current_thread()

    def stop(*_: Any) -> None:
        stopped.append(True)
        raise InterruptedError

    def from_cache(source: Any, **options: Any) -> Any:
        with replaced(source, "make_ir", stop if threading.current_thread() is asker else source.make_ir):
            return original(source, **options)

    prepare_backend(function)
    with _probing, suppress(Exception):  # the real compile reports the kernel's own errors
        original = function.compile
        with replaced(function, "compile", from_cache):
            compile()
    return bool(stopped)


def build_launcher(compiled: Any) -> None:
    """Do the part of loading that may run a C compiler, and that needs no device."""
    active_driver().launcher_cls(compiled.src, compiled.metadata)


def ir_of(compiled: Any) -> str:
    """Return a kernel's IR. Gluon and `TRITON_STORE_BINARY_ONLY` have no `ttir`, but keep earlier or later forms."""
    stages = getattr(compiled, "asm", {})
    return next((stages[name] for name in ("ttir", "glir", "ttgir", "source") if name in stages), "")


def tell_listener(**facts: Any) -> None:
    """Call the autotuning listener, which Triton has had since 3.8."""
    if listener := getattr(triton.knobs.autotuning, "listener", None):
        listener(**facts)


def reset_arguments(tuner: Any, named: dict[str, Any]) -> None:
    """Do what Triton does after a tuning. Before 3.8, its own hook fails on an argument that is None."""
    if tuner.user_defined_pre_hook:
        tuner.pre_hook(named, reset_only=True)
        return
    for name in tuner.reset_to_zero:
        if named.get(name) is not None:
            named[name].zero_()


def given_timer(tuner: Any) -> Any:
    """Return the user's `do_bench`. A tuner that Triton has run keeps Triton's default under the same name."""
    chosen = vars(tuner).get("do_bench") or getattr(tuner, "_do_bench", None)
    return None if chosen is triton.testing.do_bench else chosen


def wrapped_timing(wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Wrap the method with which `triton.autotune` times one config."""
    tuner = resolve_name("triton.runtime.autotuner:Autotuner")
    return replaced(tuner, "_bench", wrap(tuner._bench))


def interpreter_builder() -> Any:
    """Return the object whose methods carry out each operation under Triton's interpreter."""
    return resolve_name("triton.runtime.interpreter:interpreter_builder")
