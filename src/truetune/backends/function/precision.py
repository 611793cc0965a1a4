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
_CASTS = {"to", "type", "type_as", "half", "bfloat16", "float", "copy", "as_tensor"}
# These only move, choose or allocate values. `get` is any attribute, such as `.T`.
_EXACT = frozenset(
    """
    get getitem view view_as reshape reshape_as flatten unflatten squeeze unsqueeze t transpose permute movedim swapaxes
    expand expand_as broadcast_to as_strided unfold contiguous clone detach requires_grad cuda cpu from_dlpack set empty
    zeros ones cat concat stack repeat repeat_interleave tile narrow select index_select gather take_along_dim embedding
    pad flip roll tril triu where masked_fill zero abs neg relu max min amax amin maximum minimum
    """.split()  # noqa: SIM905
)
_ROUNDED_LIKE = {"ieee": "float32", "tf32": "float16", "bf16": "bfloat16"}  # TF32 has half's ten bits


@dataclass
class Precision:
    """The relative errors that a function's arithmetic may cause. `Artifact` explains the first three."""

    rounding: float = 0.0
    narrowing: float = 0.0
    drift: float = 0.0
    quantizing: float = 0.0  # as `narrowing`, but for casts to 8-bit floats
    has_own_kernels: bool = False


@contextmanager
def observed(in_torch: bool) -> Iterator[Precision]:
    """Give the precision of the block's calls. Torch is watched only with `in_torch`, as that changes how they run."""
    found = Precision()
    with ExitStack() as stack:
        if "triton.runtime.jit" in sys.modules:
            stack.enter_context(_watching_triton(found))
        torch = sys.modules.get("torch")
        if in_torch and torch:
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_watching_torch(torch, found))
        yield found


def _watching_triton(found: Precision) -> AbstractContextManager[None]:
    from truetune.toolchain.triton.internals import ir_of, watching_compiled

    def read(compiled: Any) -> None:
        found.has_own_kernels = True
        kernel = read_errors(ir_of(compiled))
        found.rounding, found.narrowing = max(found.rounding, kernel.rounding), max(found.narrowing, kernel.narrowing)
        found.drift, found.quantizing = max(found.drift, kernel.drift), max(found.quantizing, kernel.stored)

    return watching_compiled(read)


def _watching_torch(torch: Any, found: Precision) -> Any:
    class Watching(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **kwargs or {})
            name = getattr(function, "__name__", "")
            if _rounds(name, args, result):
                tolerance = _tolerance(torch, name, result)
                if getattr(result, "itemsize", 0) == 1:
                    found.quantizing = max(found.quantizing, tolerance)
                else:
                    found.narrowing = max(found.narrowing, tolerance)
            return result

    return Watching()


def _rounds(function: str, arguments: Any, result: Any) -> bool:
    """Return whether an operator may round. One that only moves values, or widens them, does not."""
    function = function.strip("_")
    if function in _CASTS:
        given = arguments[-1 if function == "copy" else 0] if arguments else None
        source, target = (DTYPES.get(str(getattr(e, "dtype", "")).removeprefix("torch.")) for e in (given, result))
        if not target:
            return False
        return not (source and 0 < source.fraction <= target.fraction)
    return function not in _EXACT and not function.endswith("_like") and not function.startswith("new_")


def _tolerance(torch: Any, function: str, result: Any) -> float:
    """Return the tolerance that fits one operator's result, under the switches that are set as it runs."""
    operator = switch_for(function)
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


def switch_for(function: str) -> str | None:
    """Return which of torch's switches of precision holds for a function, if any."""
    if function.startswith("conv"):
        return "conv"
    if function.startswith(("lstm", "gru", "rnn")) and not function.endswith("cell"):
        return "rnn"
    return "matmul" if function.endswith("cell") or any(part in function for part in _PRODUCTS) else None
