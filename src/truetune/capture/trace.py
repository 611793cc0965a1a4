"""What a kernel does with each pointer under Triton's interpreter, which makes no IR: found by watching a launch."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from truetune.capture.access import FOREIGN, Access, Loaded
from truetune.capture.call import Arguments, LiveCall, map_pointers, region_of
from truetune.capture.tables import is_wide, passed_addresses
from truetune.core.dtypes import DTYPES
from truetune.core.memory import Region
from truetune.toolchain.triton.internals import watching_interpreter
from truetune.toolchain.triton.kernels import innermost
from truetune.toolchain.triton.precision import PRODUCT_SLACK, SUM_SLACK
from truetune.verify.place import GUARD

_FLOATS = {"fp16": "float16", "bf16": "bfloat16", "fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2"}
_FLOATS |= {"fp8e4b8": "float8_e4m3fnuz", "fp8e5b16": "float8_e5m2fnuz"}


def trace_access(
    kernel: Any, call: LiveCall, regions: Mapping[str, Region], launch: Callable[[Arguments], object]
) -> tuple[Access, float]:
    """Launch a call on `regions`, holding back its writes to any other memory. Also return its `Artifact.narrowing`."""
    arguments = call.on(regions)
    trace = _Trace(call, regions, _tables_among(arguments) if call.tables else [])
    with watching_interpreter(trace):
        try:
            launch(arguments)
        except Exception as error:
            if not isinstance(error.__cause__ or error, _Stray):
                raise
    if trace.uncopied:
        raise torch.OutOfMemoryError(f"there is no room for a copy of {trace.uncopied}")
    return trace.access(iterates="while" in inspect.getsource(innermost(kernel).fn).split()), trace.narrowing()


class _Stray(Exception):
    """Ends a traced launch at its first write outside the arrays."""


class _Trace:
    """Is told of each memory access, cast and sum that the interpreter makes."""

    def __init__(self, call: LiveCall, regions: Mapping[str, Region], tables: list[Region]) -> None:
        self._call, self._regions, self._tables = call, regions, tables
        self._reads, self._writes, self._tiled = set[int](), set[int](), set[int]()
        self._casts: set[tuple[Any, Any]] = set()
        self._sums: set[Any] = set()  # the types that it adds in
        self._makes_pointers = False
        self._has_unfollowed_table = not call.tables and bool(passed_addresses(call))
        self.uncopied = ""  # a span that it was about to write, and that is the caller's own memory

    def accesses(self, addresses: Any, mask: Any, reads: bool, writes: bool) -> None:
        active = addresses[np.broadcast_to(mask, addresses.shape).astype(bool)]
        known, near = np.zeros(active.shape, bool), np.zeros(active.shape, bool)
        # A table that was not followed may point to a tensor that happens to lie beside one of these.
        margin = 0 if self._makes_pointers and self._has_unfollowed_table else GUARD
        for span in self._call.spans:
            inside = _within(active, self._regions[span.name])
            known |= inside
            near |= _within(active, self._regions[span.name], margin)
            if reads and inside.any():
                self._reads.update(span.members)
            if writes and inside.any():
                if self._regions[span.name] is span.live:
                    self.uncopied = span.name
                    raise _Stray
                self._writes.update(span.members)
                if addresses.size > 1:
                    self._tiled.update(span.members)
        for table in self._tables:
            near |= _within(active, table)
        if reads and self._makes_pointers and not near.all():
            self._reads.add(FOREIGN)
        if writes and not near.all():
            self._writes.add(FOREIGN)
        if writes and not known.all():
            raise _Stray

    def casts(self, source: Any, target: Any) -> None:
        self._casts.add((source, target))

    def adds(self, dtype: Any) -> None:
        self._sums.add(dtype)

    def makes_pointer(self) -> None:
        self._makes_pointers = True

    def access(self, iterates: bool) -> Access:
        call, reads, writes = self._call, frozenset(self._reads), frozenset(self._writes)
        if FOREIGN in writes and not self._makes_pointers and not any(is_wide(each) for _, each in call.pointers):
            raise IndexError("it writes far outside its tensors")
        loaded = set()
        if self._makes_pointers or FOREIGN in writes:
            sources = () if call.tables else range(call.passed)  # once tables are followed, nothing should be foreign
            loaded.add(Loaded(frozenset(sources), FOREIGN in reads, FOREIGN in writes))
        quantizes = any(source.is_floating() and target.is_int() for source, target in self._casts)
        return Access(reads, writes, iterates, quantizes, frozenset(self._tiled), frozenset(loaded))

    def narrowing(self) -> float:
        casts = [_tolerance(to) * (PRODUCT_SLACK if self._sums and to.is_fp8() else 1) for _, to in self._casts]
        return max([0.0, *casts, *(SUM_SLACK * _tolerance(each) for each in self._sums)])


def _within(addresses: Any, region: Region, margin: int = 0) -> Any:
    return (addresses >= region.address - margin) & (addresses < region.address + region.size + margin)


def _tables_among(arguments: Arguments) -> list[Region]:
    """Return the launch's own tables of addresses, which lie in none of the spans."""
    (args, kwargs), tensors = arguments, list[Any]()
    map_pointers((*args, *kwargs.values()), tensors.append)
    storages = (each.untyped_storage() for each in tensors if is_wide(each))
    return [region_of(each, 0, each.nbytes()) for each in storages]


def _tolerance(dtype: Any) -> float:
    return DTYPES[_FLOATS[dtype.name]].tolerance if dtype.name in _FLOATS else 0.0
