"""What a kernel does with each pointer under Triton's interpreter, which makes no IR: found by watching a launch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from truetune.backends.triton.access import FOREIGN, Access
from truetune.backends.triton.call import Call
from truetune.core.dtypes import DTYPES
from truetune.core.memory import Region
from truetune.verify.buffer import GUARD

# Each operation: where its pointers and its mask are among its arguments, and whether it reads and writes.
_OPERATIONS = {
    "create_masked_load": (0, 1, True, False),
    "create_masked_store": (0, 2, False, True),
    "create_atomic_rmw": (1, 3, True, True),
    "create_atomic_cas": (0, None, True, True),
}


def trace_access(launch: Callable[[], object], call: Call, regions: Mapping[str, Region]) -> Access:
    """Run a launch on `regions`, holding back its writes to any other memory."""
    from triton.runtime.interpreter import interpreter_builder as builder

    reads: set[int] = set()
    writes: set[int] = set()
    tiled: set[int] = set()
    floats = {layout.dtype for span in call.spans for layout in span.members.values() if layout.dtype in DTYPES}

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
            if is_write and (active & ~known).any():
                writes.update([FOREIGN] if (active & ~near).any() else ())
                raise _Stray
            return original(*arguments, **options)

        return operation

    for name in _OPERATIONS:
        setattr(builder, name, watched(name, getattr(builder, name)))
    try:
        launch()
    except Exception as error:
        if not isinstance(error.__cause__ or error, _Stray):
            raise
    finally:
        for name in _OPERATIONS:
            delattr(builder, name)
    rtol = max((DTYPES[name].tolerance for name in floats if DTYPES[name].size == 2), default=0.0)
    return Access(frozenset(reads), frozenset(writes), rtol, tiled=frozenset(tiled))


class _Stray(Exception):
    """Ends a traced launch at its first write outside the arrays."""
