"""Counting a function's arithmetic: that of torch's products, convolutions and attention."""

import sys
from contextlib import suppress
from typing import Any

from truetune.backends.function.calls import FunctionCall
from truetune.core.trial import CandidateError


def operations_of(call: FunctionCall) -> float | None:
    """Make the call, and return its operations. None if it does none that torch can count."""
    if "torch" not in sys.modules:
        return None
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.flop_counter import flop_registry

    counts: list[float] = []

    class Counting(TorchDispatchMode):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:  # torch asks this, and would take a second to import dynamo
            return "torch._dynamo" in sys.modules

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            result = op(*args, **kwargs)
            if formula := flop_registry.get(op.overloadpacket):
                named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
                # torch's formula counts the half of a causal attention that is masked out too.
                counts.append(formula(*args, **kwargs, out_val=result) / (2 if named.get("is_causal") else 1))
            return result

    call.prepare()
    with suppress(CandidateError), Counting():  # some compiled code cannot run under a mode
        call()
        return sum(counts) or None
    return None
