"""A GPU's rate of arithmetic. Our own kernel measures the plain units, and a product in torch the matrix units."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from truetune.devices.cuda.context import Gpu
from truetune.devices.cuda.driver import cu, ok
from truetune.devices.cuda.launch import KernelLaunch, word

_THREADS, _BLOCKS_PER_SM, _TURNS, _OPERATIONS_A_TURN = 256, 32, 2048, 32
_SIDE = 8192  # of a product that is large enough to reach the rate
_TRIES = 8  # timings, of which the fastest counts


def arithmetic_rate(gpu: Gpu, arithmetic: str) -> float | None:
    """Return operations a second for a type's name, or `tf32`. None for a narrow type that torch cannot multiply."""
    rates = []
    if kernel := gpu.kernels.get(f"multiply_add_{arithmetic}"):
        blocks, arguments = _BLOCKS_PER_SM * gpu.sms, [word(gpu.scratch_address), word(_TURNS)[:4]]
        launch = KernelLaunch(kernel, arguments, cu.CUstream(0), (blocks, 1, 1), (_THREADS, 1, 1))
        rates.append(blocks * _THREADS * _TURNS * _OPERATIONS_A_TURN / _seconds(gpu, launch))
    if arithmetic != "float32":
        with suppress(ImportError, RuntimeError, AssertionError):  # torch is missing, or lacks CUDA or this product
            rates.append(2 * _SIDE**3 / _seconds_of_a_product(gpu, arithmetic))
    return max(rates, default=None)


def _seconds_of_a_product(gpu: Gpu, arithmetic: str) -> float:
    """Time a large matrix product. It multiplies zeros, which draw the least power, so the clocks stay at their top."""
    import torch

    name = {"tf32": "float32", "float8": "float8_e4m3fn"}.get(arithmetic, arithmetic)
    left = torch.zeros(_SIDE, _SIDE, dtype=getattr(torch, name), device=f"cuda:{gpu.index}")
    product: Callable[..., object] = torch._int_mm if arithmetic == "int8" else torch.mm
    if arithmetic == "float8":
        one = torch.ones((), dtype=torch.float32, device=left.device)
        product = partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16, use_fast_accum=True)
    matmul = torch.backends.cuda.matmul
    # torch has only the second switch up to 2.8.
    switch, value = ("fp32_precision", "tf32") if hasattr(matmul, "fp32_precision") else ("allow_tf32", True)
    before = getattr(matmul, switch)
    setattr(matmul, switch, value)
    try:
        with torch.autocast("cuda", enabled=False):
            return _seconds(gpu, partial(product, left, left.T))
    finally:
        setattr(matmul, switch, before)


def _seconds(gpu: Gpu, launch: Callable[[], object]) -> float:
    return min(seconds_on(cu.CUstream(0), gpu, launch) for _ in range(_TRIES))


def seconds_on(stream: Any, gpu: Gpu, work: Callable[[], object]) -> float:
    """Time work by events, which leave out the wait for the GPU while another process has it."""
    start, end = gpu.events(2)
    work()  # keeps the GPU busy while the host queues the rest
    ok(cu.cuEventRecord(start, stream))
    work()
    ok(cu.cuEventRecord(end, stream))
    ok(cu.cuEventSynchronize(end))
    return float(ok(cu.cuEventElapsedTime(start, end))) / 1e3
