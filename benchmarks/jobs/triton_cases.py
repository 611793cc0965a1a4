"""Six Triton kernels, with configs and a call. The functions are bare, so that each run can compile them afresh."""

from collections import namedtuple
from itertools import product

import torch
import triton
import triton.language as tl

Case = namedtuple("Case", "function configs key grid arguments")


def grid_of(**axes):
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    return [triton.Config(point, num_warps=point.pop("warps"), num_stages=point.pop("stages", 3)) for point in points]


def half(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def matmul(c, a, b, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    left, right = a + (rows % M)[:, None] * K + k[None, :], b + k[:, None] * N + columns[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, K, BK):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += BK
        right += BK * N
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(tl.float16), (rows < M)[:, None])


def int4_gemm(c, a, packed, scales, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        nibbles = tl.load(packed + (k // 8)[:, None] * N + columns[None, :]) >> (k % 8 * 4)[:, None] & 15
        weights = (nibbles - 8).to(tl.float16) * tl.load(scales + start // 128 * N + columns)[None, :]
        total = tl.dot(tl.load(a + (rows % M)[:, None] * K + k[None, :]), weights, total)
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(tl.float16), (rows < M)[:, None])


def silu(y, x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n).to(tl.float32)
    tl.store(y + i, value * tl.sigmoid(value), i < n)


def layer_norm(y, x, weight, bias, N, BLOCK: tl.constexpr):
    x += tl.program_id(0) * N
    y += tl.program_id(0) * N
    sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        value = tl.load(x + start + tl.arange(0, BLOCK)).to(tl.float32)
        sums += value
        squares += value * value
    mean = tl.sum(sums) / N
    scale = tl.rsqrt(tl.sum(squares) / N - mean * mean + 1e-5)
    for start in range(0, N, BLOCK):
        i = start + tl.arange(0, BLOCK)
        tl.store(y + i, (tl.load(x + i) - mean) * scale * tl.load(weight + i) + tl.load(bias + i))


def attention(out, q, k, v, T, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head, d = tl.program_id(1) * T * D, tl.arange(0, D)[None, :]
    mine = head + (tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * D + d
    query = tl.load(q + mine)
    top, mass, total = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    for start in range(0, T, BN):
        theirs = head + (start + tl.arange(0, BN))[:, None] * D + d
        scores = tl.dot(query, tl.trans(tl.load(k + theirs))) * (1.4426950409 / D**0.5)
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        total = tl.dot(shares.to(tl.float16), tl.load(v + theirs), total * decay[:, None])
        top, mass = higher, mass * decay + tl.sum(shares, 1)
    tl.store(out + mine, total / mass[:, None])


def tiles(m, n):
    return lambda meta: (triton.cdiv(m, meta["BM"]), triton.cdiv(n, meta["BN"]))


def matmul_case(m, n, k, rows):
    configs = grid_of(BM=rows, BN=[64, 128, 256], BK=[32, 64], warps=[4, 8], stages=[3, 4])
    return Case(matmul, configs, ["M", "N", "K"], tiles(m, n), (half(m, n), half(m, k), half(k, n), m, n, k))


def int4_case(m=16, n=8192, k=2048):
    packed = torch.randint(-(2**31), 2**31, (k // 8, n), device="cuda", dtype=torch.int32)
    configs = grid_of(BM=[16], BN=[32, 64, 128], BK=[64, 128], warps=[2, 4, 8], stages=[2, 4])
    return Case(int4_gemm, configs, ["M"], tiles(m, n), (half(m, n), half(m, k), packed, half(k // 128, n), m, n, k))


def silu_case(n=2**20):
    configs = grid_of(BLOCK=[256, 512, 1024, 2048, 4096, 8192], warps=[1, 2, 4, 8])
    return Case(silu, configs, ["n"], lambda meta: (triton.cdiv(n, meta["BLOCK"]),), (half(n), half(n), n))


def layer_norm_case(m=4096, n=4096):
    configs = grid_of(BLOCK=[256, 512, 1024, 2048, 4096], warps=[1, 2, 4, 8, 16])
    return Case(layer_norm, configs, ["N"], (m,), (half(m, n), half(m, n), half(n), half(n), n))


def attention_case(heads=32, t=1024, d=64):
    configs = grid_of(BM=[64, 128], BN=[32, 64, 128], warps=[4, 8], stages=[2, 3, 4])
    return Case(
        attention, configs, ["T"], lambda meta: (t // meta["BM"], heads), (*(half(heads, t, d) for _ in "oqkv"), t, d)
    )


CASES = {
    "matmul 2048^3": lambda: matmul_case(2048, 2048, 2048, [64, 128]),
    "matmul 16x8192x2048": lambda: matmul_case(16, 8192, 2048, [16, 32]),
    "int4 GEMM": int4_case,
    "SiLU": silu_case,
    "layer norm": layer_norm_case,
    "attention": attention_case,
}
