"""How coarse a function's arithmetic is, seen from the Triton kernels and torch operators of one call."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from truetune.backends.triton.precision import read_errors
from truetune.core.dtypes import DTYPES
from truetune.core.patching import replaced

_PRODUCTS = ("matmul", "mm", "linear", "einsum", "tensordot", "attention")  # parts of torch's names


@dataclass
class Precision:
    """The fields are as in `Artifact`."""

    rounding: float = 0.0
    narrowing: float = 0.0


@contextmanager
def observed(in_torch: bool) -> Iterator[Precision]:
    """Watching torch's operators changes how a call runs, so that is done only where asked."""
    found = Precision()
    with ExitStack() as stack:
        if jit := sys.modules.get("triton.runtime.jit"):
            stack.enter_context(replaced(jit.JITFunction, "run", _reading_ir(jit.JITFunction.run, found)))
        if in_torch and (torch := sys.modules.get("torch")):
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_watching_torch(torch, found))
        yield found


def _reading_ir(run: Any, found: Precision) -> Any:
    def reading(*arguments: Any, **options: Any) -> Any:
        compiled = run(*arguments, **options)
        rounding, narrowing = read_errors(getattr(compiled, "asm", {}).get("ttir", ""))
        found.rounding, found.narrowing = max(found.rounding, rounding), max(found.narrowing, narrowing)
        return compiled

    return reading


def _watching_torch(torch: Any, found: Precision) -> Any:
    class Watching(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **kwargs or {})
            if type(result) is torch.Tensor and (dtype := DTYPES.get(str(result.dtype).removeprefix("torch."))):
                name, backends = getattr(function, "__name__", ""), torch.backends
                tf32 = dtype.name == "float32" and result.is_cuda
                tf32 = tf32 and (
                    backends.cudnn.allow_tf32
                    if name.startswith(("conv", "lstm", "gru", "rnn"))
                    else backends.cuda.matmul.allow_tf32 and any(part in name for part in _PRODUCTS)
                )
                found.narrowing = max(found.narrowing, DTYPES["float16" if tf32 else dtype.name].tolerance)
            return result

    return Watching()
