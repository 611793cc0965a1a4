"""How coarse a function's arithmetic is, seen from the Triton kernels and torch operators of one call."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from truetune.cases.torch_switches import float32_precision
from truetune.core.dtypes import DTYPES
from truetune.toolchain.triton.precision import SUM_SLACK, read_errors

_PRODUCTS = ("matmul", "mm", "linear", "einsum", "tensordot", "attention")  # parts of torch's names
_ROUNDED_LIKE = {"ieee": "float32", "tf32": "float16", "bf16": "bfloat16"}  # TF32 has half's ten bits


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
        if "triton.runtime.jit" in sys.modules:
            stack.enter_context(_watching_triton(found))
        if in_torch and (torch := sys.modules.get("torch")):
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_watching_torch(torch, found))
        yield found


def _watching_triton(found: Precision) -> AbstractContextManager[None]:
    from truetune.toolchain.triton.internals import ir_of, watching_compiled

    def read(compiled: Any) -> None:
        rounding, narrowing = read_errors(ir_of(compiled))
        found.rounding, found.narrowing = max(found.rounding, rounding), max(found.narrowing, narrowing)

    return watching_compiled(read)


def _watching_torch(torch: Any, found: Precision) -> Any:
    class Watching(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **kwargs or {})
            found.narrowing = max(found.narrowing, _tolerance(torch, getattr(function, "__name__", ""), result))
            return result

    return Watching()


def _tolerance(torch: Any, function: str, result: Any) -> float:
    """Return the tolerance that fits one operator's result, under the switches that are set as it runs."""
    operator = _operator(function)
    if operator and type(result) is tuple and result:  # as from a recurrent layer, which also returns its state
        result = result[0]
    if type(result) is not torch.Tensor or not (dtype := DTYPES.get(str(result.dtype).removeprefix("torch."))):
        return 0.0
    if dtype.name == "float32" and operator:
        return DTYPES[_ROUNDED_LIKE[float32_precision(result.is_cuda, operator)]].tolerance
    is_half_product = dtype.name == "float16" and operator == "matmul" and result.is_cuda
    if is_half_product and getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False):
        return SUM_SLACK * dtype.tolerance
    return dtype.tolerance


def _operator(function: str) -> str | None:
    """Return which of torch's switches of precision holds for a function, if any."""
    if function.startswith("conv"):
        return "conv"
    if function.startswith(("lstm", "gru", "rnn")) and not function.endswith("cell"):
        return "rnn"
    return "matmul" if function.endswith("cell") or any(part in function for part in _PRODUCTS) else None
