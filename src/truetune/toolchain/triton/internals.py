"""All that we use of Triton beyond its documented interface. `require` says what a new release has moved."""

import functools
import inspect
import re
import textwrap
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

import triton

from truetune.core.errors import InputError
from truetune.core.imports import when_imported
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
# The interpreter's operations. For an access: which arguments are its pointers and mask, and if it reads and writes.
_ACCESSES = {
    "create_masked_load": (0, 1, True, False),
    "create_masked_store": (0, 2, False, True),
    "create_atomic_rmw": (1, 3, True, True),
    "create_atomic_cas": (0, None, True, True),
}
_CASTS, _SUMS = ("cast_impl", "create_fp_to_fp"), ("create_fadd", "create_dot")
_POINTER_FROM_INTEGER = "create_int_to_ptr"
_JIT_OPTIONS = "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline"
_probing = threading.Lock()


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))


def _own_hash() -> str:
    """Return the name of the function with which Triton hashes its own files."""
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
    import torch  # a function may use Triton without it

    return torch.device("cpu") if interpreting() else active_driver().get_active_torch_device()


def compiler_identity() -> tuple[str, list[Any]]:
    """Return Triton's hash of itself, and the environment variables that change what it compiles."""
    variables = resolve_name("triton._C.libtriton:get_cache_invalidating_env_vars")()
    return resolve_name(_own_hash())(), sorted(variables.items())


def load(compiled: Any) -> Any:
    """Load a compiled kernel onto the current device, and return it."""
    kernel = compiled.result() if hasattr(compiled, "future") else compiled  # a future under `AsyncCompileMode`
    kernel._init_handles()
    return kernel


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


class _AlwaysEmpty(dict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def tell_equal_values_apart(function: Any) -> None:
    """Drop the shortcut by which Triton, from 3.5 on, runs the kernel compiled for a constant 1.0 when given 1."""
    device = active_driver().get_current_device()
    kernels, *shortcuts, target, backend, bind = function.device_caches[device]
    function.device_caches[device] = kernels, *(_AlwaysEmpty() for _ in shortcuts), target, backend, bind


def start_compiler() -> None:
    """Have Triton do what it puts off until its first launch, such as hashing its own files."""
    compiler_identity()
    triton.compiler.make_backend(active_driver().get_current_target()).hash()


def identity_of(compiled: Any) -> tuple[Any, ...]:
    """Return all that decides how a compiled kernel runs."""
    return compiled.kernel, compiled.packed_metadata, compiled.metadata.shared


def usage_of(compiled: Any) -> dict[str, int]:
    """Return what a compiled kernel takes of the device. Its registers are known only once it has been loaded."""
    metadata = compiled.metadata
    usage = {"shared_bytes": metadata.shared}
    if hasattr(compiled, "n_regs"):
        usage |= {"registers": compiled.n_regs, "spill_bytes": 4 * compiled.n_spills}
        usage["threads"] = metadata.num_warps * metadata.target.warp_size
    return usage


def _cache_entry(key: str) -> Any:
    return resolve_name("triton.runtime.cache:get_cache_manager")(key)


def cache_entry_of(compiled: Any) -> tuple[str, dict[str, bytes]]:
    """Return the key under which Triton's cache holds a compiled kernel, and its files there by name."""
    paths = getattr(compiled, "metadata_group", None)
    if paths is None:  # Triton 3.4 does not keep them
        paths = _cache_entry(compiled.hash).get_group(f"{compiled.src.name[:150]}.json")
    return compiled.hash, {name: Path(path).read_bytes() for name, path in paths.items()}


def add_to_cache(key: str, files: Mapping[str, bytes]) -> None:
    """Put what another machine compiled in this one's cache, so that a launch finds it."""
    cache = _cache_entry(key)
    index = next(name for name in files if name.endswith(".json"))
    if not cache.get_group(index):
        cache.put_group(index, {name: cache.put(data, name) for name, data in files.items()})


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
    """Wrap, during a block, the method with which `triton.autotune` times one config."""
    tuner = resolve_name("triton.runtime.autotuner:Autotuner")
    return replaced(tuner, "_bench", wrap(tuner._bench))


def wrap_timing(wrap: Callable[[Any], Any]) -> None:
    """Wrap, for good, the method with which `triton.autotune` times one config."""
    tuner = resolve_name("triton.runtime.autotuner:Autotuner")
    tuner._bench = wrap(tuner._bench)


def wrap_launches(wrap: Callable[[Any], Any]) -> None:
    """Wrap, for good, the method through which every `triton.jit` function is launched."""

    def patch(kind: Any) -> None:
        if hasattr(kind, "run"):  # the interpreter of Triton 3.4 has none
            kind.run = wrap(kind.run)

    patch(resolve_name("triton.runtime.jit:JITFunction"))
    when_imported("triton.runtime.interpreter", lambda module: patch(module.InterpretedFunction))


def loaded(function: Any, values: Mapping[str, Any]) -> Any:
    """Return the kernel that a launch with these arguments and options would run. The interpreter has none."""
    compiled = function.run(grid=(1,), warmup=True, **values)
    return None if compiled is None else load(compiled)


def has_hooks(function: Any) -> bool:
    """Return whether the program has asked for its own functions to be called before each launch of a kernel."""
    return bool(getattr(function, "pre_run_hooks", ()))


def source_of(function: Any) -> str:
    """Return the text that Triton compiles. A program may have changed it since it was read from its file."""
    return getattr(function, "src", None) or textwrap.dedent(inspect.getsource(function.fn))


def decorator_of(function: Any) -> str | None:
    """Return the decorator that made a device function, as source; or None if it is Gluon's."""
    if not hasattr(function, "arg_names"):
        return "triton.constexpr_function"
    if getattr(function, "is_gluon", bool)():
        return None
    given = getattr(function, "kwargs", None) or vars(function)  # the interpreter keeps them apart
    options = [f"{name}={given[name]!r}" for name in _JIT_OPTIONS if given.get(name)]
    return f"triton.jit({', '.join(options)})" if options else "triton.jit"


def watching_compiled(see: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Show `see` the compiled kernel of each launch during a block."""
    function = resolve_name("triton.runtime.jit:JITFunction")
    original = function.run

    def run(*arguments: Any, **options: Any) -> Any:
        compiled = original(*arguments, **options)
        see(compiled)
        return compiled

    return replaced(function, "run", run)


class Watcher(Protocol):
    """Is told what a kernel does under Triton's interpreter. The types are Triton's."""

    def accesses(self, addresses: Any, mask: Any, reads: bool, writes: bool) -> None:
        """Called ahead of the access, with NumPy arrays. The mask may be True."""

    def casts(self, source: Any, target: Any) -> None: ...

    def adds(self, dtype: Any) -> None: ...

    def makes_pointer(self) -> None: ...


@contextmanager
def watching_interpreter(watcher: Watcher) -> Iterator[None]:
    builder = resolve_name("triton.runtime.interpreter:interpreter_builder")

    def watched(name: str, original: Any, *arguments: Any, **options: Any) -> Any:
        if name in _ACCESSES:
            pointers, mask, reads, writes = _ACCESSES[name]
            watcher.accesses(arguments[pointers].data, True if mask is None else arguments[mask].data, reads, writes)
        result = original(*arguments, **options)
        if name in _CASTS:
            watcher.casts(arguments[0].dtype.scalar, arguments[1].scalar)
        elif name in _SUMS:
            watcher.adds(result.dtype.scalar)
        elif name == _POINTER_FROM_INTEGER:
            watcher.makes_pointer()
        return result

    with ExitStack() as stack:
        for name in (*_ACCESSES, *_CASTS, *_SUMS, _POINTER_FROM_INTEGER):
            stack.enter_context(replaced(builder, name, functools.partial(watched, name, getattr(builder, name))))
        yield
