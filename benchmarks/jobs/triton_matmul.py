"""The 48-config Triton matmul: as a `tt.Function` if MATMUL_AS is "function", else as a `tt.TritonKernel`."""

import os
import runpy
from pathlib import Path

import torch
import triton

import truetune as tt

cases = runpy.run_path(str(Path(__file__).parents[1] / "triton_cases.py"))
kernel, n = triton.jit(cases["matmul"]), 2048
case = cases["CASES"]["matmul 2048^3"]()
space = tt.Space.of(
    {**each.kwargs, "num_warps": each.num_warps, "num_stages": each.num_stages} for each in case.configs
)
c, a, b, *_ = case.arguments


def matmul(a, b, BM, BN, BK, num_warps, num_stages):
    c = torch.empty_like(a)
    kernel[n // BM, n // BN](c, a, b, n, n, n, BM, BN, BK, num_warps=num_warps, num_stages=num_stages)
    return c


if os.environ.get("MATMUL_AS") == "function":
    job = tt.Job(tt.Function(matmul), space, arguments={"a": a, "b": b})
else:
    arguments = {"c": tt.Out(c), "a": a, "b": b, "M": n, "N": n, "K": n}
    job = tt.Job(tt.TritonKernel(kernel, grid=lambda BM, BN: (n // BM, n // BN)), space, arguments=arguments)
