"""A Helion product, tuned over Helion's own settings. It was tried with Helion 1.4 and torch 2.11."""

import functools

import helion
import helion.language as hl
import torch

import truetune as tt


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.size(), b.size(1)
    c = torch.empty([m, n], dtype=a.dtype, device=a.device)
    for rows, columns in hl.tile([m, n]):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for inner in hl.tile(k):
            total = torch.addmm(total, a[rows, inner], b[inner, columns])
        c[rows, columns] = total
    return c


@functools.cache
def kernel(tile, warps, stages):
    config = helion.Config(block_sizes=list(tile), num_warps=warps, num_stages=stages, l2_groupings=[8])
    return helion.kernel(product, config=config, static_shapes=True)


def matmul(a, b, TILE, WARPS, STAGES):
    return kernel(TILE, WARPS, STAGES)(a, b)


def arguments(n, seed):
    a, b = torch.randn(2, n, n, generator=torch.Generator().manual_seed(seed)).half()
    return {"a": a.cuda(), "b": b.cuda()}


job = tt.Job(
    tt.Function(matmul),
    tt.Space({"TILE": [(64, 128, 64), (128, 128, 64), (128, 256, 64)], "WARPS": [4, 8], "STAGES": [3, 4]}),
    workloads={"n": [2048]},
    arguments=arguments,
    reference=lambda a, b: a.float() @ b.float(),
)
