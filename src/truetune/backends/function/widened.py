"""Running a function in a wider type than it was written for, which gives a nearly exact answer to judge errors by."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from truetune.backends.function.calls import FunctionCall, FunctionLauncher
from truetune.backends.function.first_call import limited_unless_compiling
from truetune.backends.function.given import Given
from truetune.backends.function.precision import switch_for
from truetune.cases.arrays import library_of
from truetune.cases.conversion import expected_bytes
from truetune.cases.torch_switches import float32_precision
from truetune.core.arguments import Array, Role
from truetune.core.config import Config
from truetune.core.dtypes import DTYPES, is_known
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError
from truetune.verify.checker import Checker
from truetune.verify.chunks import in_memory
from truetune.verify.yardsticks import Widened

_LIMIT_S = 30.0
_SLOWER = 64  # float64 takes this many times as long on most GPUs
_CASTS = {"half", "bfloat16", "float"}
# Torch's functions that must see the tensor itself, and not a wider copy.
_AS_GIVEN = {"__get__", "__set__", "grad", "backward", "register_hook", "data_ptr", "untyped_storage", "is_contiguous"}


class _NotWidened(Exception):
    """The function would compute something else in a wider type."""


def widened_outputs(launcher: FunctionLauncher, checker: Checker, config: Config, limit_s: float) -> Widened | None:
    """Return a config's outputs as a wider type gives them, on copies of the inputs. None if it cannot run so."""
    outputs = [each for each in checker.outputs if is_known(each.layout.dtype) and not each.spec.views]
    floats = [each for each in outputs if each.dtype.kind == "f"]
    floats = floats or [each for each in checker.passed if each.role.is_input and each.dtype.kind == "f"]
    wide = "float32" if all(each.dtype.size <= 2 for each in floats) else "float64"
    is_written_through_views = any(each.spec.views for each in checker.passed if each.role is not Role.IN)
    needed = sum(each.spec.size // each.dtype.size for each in checker.buffers.values()) * DTYPES[wide].size
    if is_written_through_views or not checker.has_room(needed) or all(each.dtype.name == wide for each in floats):
        return None
    call, gpu = FunctionCall(launcher, config, checker.arrays()), launcher.timer.gpu
    try:
        with limited_unless_compiling(_LIMIT_S + _SLOWER * limit_s), _jax_in(wide):
            call.prepare(Given.on(checker.arrays(), launcher.case, gpu, lambda array: _as_wide(array, wide)))
            with _torch_in(wide):
                call.run_whole()
            values = call.given.arrays | call.values()
            found = {}
            for each in outputs:
                name = each.spec.name
                if name in values:
                    data = expected_bytes(values[name], Array(name, each.role, each.layout, None), gpu)
                    found[name] = in_memory(launcher.memory, data)
    except CandidateError as error:
        if error.fatal:
            raise
        return None
    except (_NotWidened, InputError, MemoryError, RuntimeError):  # torch's lack of memory is a RuntimeError
        return None
    finally:
        call.release()
    return wide, found


def _as_wide(array: Any, wide: str) -> Any:
    """Return a copy of an array, in the wide type if it holds floats."""
    dtype = DTYPES.get(str(array.dtype).removeprefix("torch."))
    is_narrower = bool(dtype and dtype.kind == "f" and dtype.size < DTYPES[wide].size)
    if library_of(array) != "torch":
        return array.astype(wide) if is_narrower else array.copy()
    target = getattr(sys.modules["torch"], wide) if is_narrower else array.dtype
    return array.detach().to(target, copy=True).requires_grad_(array.requires_grad)


def _jax_in(wide: str) -> AbstractContextManager[object]:
    enable = getattr(sys.modules.get("jax"), "enable_x64", None)
    return enable(True) if enable and wide == "float64" else nullcontext()


@contextmanager
def _torch_in(wide: str) -> Iterator[None]:
    """Widen all that torch's operators are given, and ignore casts to narrower types.

    Raises `_NotWidened` if the block draws random numbers, since those would differ in the wider type.
    """
    if not (torch := sys.modules.get("torch")):
        yield
        return

    def generators() -> list[bytes]:
        states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
        return [each.numpy().tobytes() for each in states]

    before = generators()
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_widening(torch, getattr(torch, wide)))
        yield
    if generators() != before:
        raise _NotWidened


def _widening(torch: Any, wide: Any) -> Any:
    def is_narrow(dtype: Any, than: Any) -> bool:
        return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize < than.itemsize

    def widened(value: Any, to: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(widened(each, to) for each in value)
        if isinstance(value, torch.Tensor):
            return value.to(to) if is_narrow(value.dtype, to) else value
        return to if is_narrow(value, to) else value

    class Widening(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = getattr(function, "__name__", ""), kwargs or {}
            if name in _AS_GIVEN:
                return function(*args, **kwargs)
            if name in _CASTS:
                return args[0].to(wide) if args[0].dtype != torch.float64 else args[0]
            if name == "view" and any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
                raise _NotWidened
            on_gpu = any(getattr(each, "is_cuda", False) for each in args)
            operator = switch_for(name)
            is_cut = operator and float32_precision(on_gpu, operator) != "ieee"  # as float32 is to TF32
            to = torch.float64 if is_cut else wide
            is_in_place = name.startswith(("__setitem__", "__i")) or (name.endswith("_") and not name.endswith("__"))
            kept = args[:1] if is_in_place else ()
            named = {key: each if key == "out" else widened(each, to) for key, each in kwargs.items()}
            with torch.autocast("cuda" if on_gpu else "cpu", enabled=False):
                result = function(*kept, *widened(args[len(kept) :], to), **named)
            return result.to(wide) if is_cut and isinstance(result, torch.Tensor) else result

    return Widening()
