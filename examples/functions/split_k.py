"""A product with few outputs and long sums: split along K and then reduced, against cuBLAS."""

import torch
import triton
import triton.language as tl

import truetune as tt


@triton.jit
def partial_products(parts, a, b, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    share = K // tl.num_programs(2)
    k = tl.program_id(2) * share + tl.arange(0, BK)
    left, right = a + rows[:, None] * K + k[None, :], b + k[:, None] * N + columns[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, share, BK):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += BK
        right += BK * N
    tl.store(parts + (tl.program_id(2) * M + rows[:, None]) * N + columns[None, :], total)


@triton.jit
def add_parts(c, parts, size, SPLITS: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(c + i, tl.sum(tl.load(parts + tl.arange(0, SPLITS)[:, None] * size + i[None, :]), 0))


def workspace(a, b, SPLITS):
    return {"parts": a.new_empty((SPLITS, len(a), b.shape[1]), dtype=torch.float32)}


def split_k(a, b, parts, BM, BN, BK, SPLITS, STAGES):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty((m, n))
    partial_products[m // BM, n // BN, SPLITS](parts, a, b, m, n, k, BM, BN, BK, num_stages=STAGES)
    add_parts[(m * n // 256,)](c, parts, m * n, SPLITS)
    return c


def arguments(seed):
    random = torch.Generator().manual_seed(seed)
    shapes = {"a": (64, 32768), "b": (32768, 256)}
    return {name: torch.randn(shape, generator=random).half().cuda() for name, shape in shapes.items()}


space = tt.Space(
    {"BM": [32, 64], "BN": [32, 64, 128], "BK": [32, 64, 128], "SPLITS": [8, 16, 32, 64], "STAGES": [2, 3, 4]}
)
job = tt.Job(
    tt.Function({"cublas": lambda a, b: a @ b, "split_k": split_k}, setup=workspace),
    space,
    arguments=arguments,
    reference=lambda a, b: a.float() @ b.float(),
)
