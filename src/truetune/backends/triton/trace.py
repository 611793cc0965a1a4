"""What a kernel does with each pointer under Triton's interpreter, which makes no IR: found by watching a launch."""

import inspect
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from truetune.backends.triton.access import FOREIGN, Access, Loaded
from truetune.backends.triton.call import Call, map_pointers, region_of
from truetune.backends.triton.internals import interpreter_builder
from truetune.backends.triton.precision import PRODUCT_SLACK, SUM_SLACK
from truetune.backends.triton.redirect import Redirection
from truetune.backends.triton.request import HookedLaunch, Request
from truetune.backends.triton.sources import innermost
from truetune.backends.triton.tables import is_wide
from truetune.core.config import Config
from truetune.core.dtypes import DTYPES
from truetune.core.patching import replaced
from truetune.devices.torch.memory import TorchMemory
from truetune.verify.buffer import GUARD

# Each operation: where its pointers and its mask are among its arguments, and whether it reads and writes.
_OPERATIONS = {
    "create_masked_load": (0, 1, True, False),
    "create_masked_store": (0, 2, False, True),
    "create_atomic_rmw": (1, 3, True, True),
    "create_atomic_cas": (0, None, True, True),
}
_FLOATS = {"fp16": "float16", "bf16": "bfloat16", "fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2"}
_FLOATS |= {"fp8e4b8": "float8_e4m3fnuz", "fp8e5b16": "float8_e5m2fnuz"}


def trace_access(request: Request, config: Config) -> tuple[Access, float]:
    """Launch a config on copies, holding back its writes to any other memory. Also return its `Artifact.narrowing`."""
    builder, call = interpreter_builder(), request.call
    regions = call.copies(TorchMemory(request.device))
    args, kwargs = call.on(regions)
    launch = replace(request, pre_hook=None).launcher(config, (args, kwargs))
    launch.wrap_functions(Redirection(call, regions, set()).wrap)
    tables = [region_of(each.untyped_storage(), 0, each.untyped_storage().nbytes()) for each in _tables(call, launch)]
    made: list[bool] = []  # has an entry if it makes a pointer from an integer
    casts: set[tuple[Any, Any]] = set()
    sums: set[Any] = set()  # the types that it adds in
    reads: set[int] = set()
    writes: set[int] = set()
    tiled: set[int] = set()

    def watched(name: str, original: Any) -> Any:
        pointers, mask, is_read, is_write = _OPERATIONS[name]

        def operation(*arguments: Any, **options: Any) -> Any:
            addresses = arguments[pointers].data
            active = (
                np.ones(addresses.shape, bool)
                if mask is None
                else np.broadcast_to(arguments[mask].data, addresses.shape)
            )
            known, near = np.zeros(addresses.shape, bool), np.zeros(addresses.shape, bool)
            for span in call.spans:
                start, size = regions[span.name][:2]
                inside = active & (addresses >= start) & (addresses < start + size)
                known |= inside
                near |= (addresses >= start - GUARD) & (addresses < start + size + GUARD)
                if inside.any():
                    reads.update(span.members if is_read else ())
                    writes.update(span.members if is_write else ())
                    tiled.update(span.members if is_write and addresses.size > 1 else ())
            for start, size, _ in tables:
                near |= (addresses >= start) & (addresses < start + size)
            reads.update([FOREIGN] if is_read and made and (active & ~near).any() else ())
            if is_write and (active & ~known).any():
                writes.update([FOREIGN] if (active & ~near).any() else ())
                raise _Stray
            return original(*arguments, **options)

        return operation

    def casting(name: str, original: Any) -> Any:
        return lambda value, to, *more: casts.add((value.dtype.scalar, to.scalar)) or original(value, to, *more)  # type: ignore[func-returns-value]

    def adding(name: str, original: Any) -> Any:
        return lambda *terms: sums.add((total := original(*terms)).dtype.scalar) or total  # type: ignore[func-returns-value]

    def pointing(name: str, original: Any) -> Any:
        return lambda *arguments: made.append(True) or original(*arguments)  # type: ignore[func-returns-value]

    wrappers = dict.fromkeys(_OPERATIONS, watched) | {"create_int_to_ptr": pointing}
    wrappers |= {"cast_impl": casting, "create_fp_to_fp": casting, "create_fadd": adding, "create_dot": adding}
    with ExitStack() as watching:
        for name, wrapper in wrappers.items():
            watching.enter_context(replaced(builder, name, wrapper(name, getattr(builder, name))))
        try:
            launch()
        except Exception as error:
            if not isinstance(error.__cause__ or error, _Stray):
                raise
    quantizes = any(source.is_floating() and to.is_int() for source, to in casts)
    slack = {to: PRODUCT_SLACK if sums and to.is_fp8() else 1 for _, to in casts}
    narrowing = max(
        [0.0, *(slack[to] * _tolerance(to) for to in slack), *(SUM_SLACK * _tolerance(each) for each in sums)]
    )
    iterates = "while" in inspect.getsource(innermost(launch.kernel).fn).split()
    if FOREIGN in writes and not made and not any(is_wide(tensor) for _, tensor in call.pointers):
        raise IndexError("it writes far outside its tensors")
    sources = frozenset(
        () if call.tables else range(call.passed)
    )  # once tables are followed, nothing should be foreign
    loaded = frozenset([Loaded(sources, FOREIGN in reads, FOREIGN in writes)] if made or FOREIGN in writes else ())
    return Access(frozenset(reads), frozenset(writes), iterates, quantizes, frozenset(tiled), loaded), narrowing


def _tables(call: Call, launch: HookedLaunch) -> list[Any]:
    """Return the launch's own tables of addresses, which lie in none of the spans."""
    found: list[Any] = []
    for value in launch.named.values() if call.tables else ():
        map_pointers(value, found.append)
    return list(filter(is_wide, found))


def _tolerance(dtype: Any) -> float:
    return DTYPES[_FLOATS[dtype.name]].tolerance if dtype.name in _FLOATS else 0.0


class _Stray(Exception):
    """Ends a traced launch at its first write outside the arrays."""
