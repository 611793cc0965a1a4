"""A small mixture-of-experts op: group the tokens by expert, then two grouped products with an activation between."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["pairs", "block"])
def group_pairs(ids, order, owners, used, pairs, block, EXPERTS: tl.constexpr):
    """One program for each expert lists its pairs of token and expert, padded to a whole number of blocks."""
    expert, lanes = tl.program_id(0), tl.arange(0, 2048)
    counts = tl.zeros((EXPERTS,), tl.int32)
    for first in range(0, pairs, 2048):
        inside = first + lanes < pairs
        counts += tl.histogram(tl.load(ids + first + lanes, inside, 0), EXPERTS, inside)
    padded = tl.cdiv(counts, block) * block
    start = tl.sum(tl.where(tl.arange(0, EXPERTS) < expert, padded, 0))
    end = tl.sum(tl.where(tl.arange(0, EXPERTS) <= expert, padded, 0))
    filled = start
    for first in range(0, pairs, 2048):
        mine = tl.load(ids + first + lanes, first + lanes < pairs, -1) == expert
        tl.store(order + filled + tl.cumsum(mine.to(tl.int32), 0) - 1, first + lanes, mine)
        filled += tl.sum(mine.to(tl.int32))
    tl.store(order + filled + lanes, pairs, filled + lanes < end)
    for first in range(start // block, end // block, 2048):
        tl.store(owners + first + lanes, expert, first + lanes < end // block)
    tl.store(used, end, expert == tl.num_programs(0) - 1)


@triton.jit(do_not_specialize=["pairs", "blocks", "pairs_per_row"])
def grouped_product(
    c, a, w, order, owners, used, pairs, blocks, pairs_per_row, N, K,
    BLOCK_SIZE_M: tl.constexpr, BLOCK_SIZE_N: tl.constexpr, BLOCK_SIZE_K: tl.constexpr, GROUP_SIZE_M: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, BLOCK_SIZE_N)
    row, column = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, blocks, across, GROUP_SIZE_M)
    if row * BLOCK_SIZE_M >= tl.load(used):
        return
    rows, columns = tl.load(order + row * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)), column * BLOCK_SIZE_N
    columns, k, real = columns + tl.arange(0, BLOCK_SIZE_N), tl.arange(0, BLOCK_SIZE_K), rows[:, None] < pairs
    left = a + (rows // pairs_per_row)[:, None].to(tl.int64) * K + k[None, :]
    right = w + (tl.load(owners + row).to(tl.int64) * N + columns[None, :] % N) * K + k[:, None]
    total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
    for done in range(0, K, BLOCK_SIZE_K):
        tile = tl.load(left + done, real & (k[None, :] < K - done), 0.0)
        total = tl.dot(tile, tl.load(right + done, k[:, None] < K - done, 0.0), total)
    tl.store(c + rows[:, None].to(tl.int64) * N + columns[None, :], total, real & (columns[None, :] < N))


def moe(x, w1, w2, gates, ids, BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, GROUP_SIZE_M, num_warps, num_stages):
    pairs, experts = ids.numel(), len(w1)
    blocks = min(pairs, pairs // BLOCK_SIZE_M + experts)
    order, owners, used = (ids.new_empty(size) for size in (blocks * BLOCK_SIZE_M, blocks, 1))
    group_pairs[(experts,)](ids, order, owners, used, pairs, BLOCK_SIZE_M, triton.next_power_of_2(experts))

    def product(a, w, pairs_per_row):
        c, (n, k) = a.new_empty((pairs, w.shape[1])), w.shape[1:]
        tiles = BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, GROUP_SIZE_M
        grouped_product[(blocks * triton.cdiv(n, BLOCK_SIZE_N),)](
            c, a, w, order, owners, used, pairs, blocks, pairs_per_row, n, k, *tiles,
            num_warps=num_warps, num_stages=num_stages,
        )  # fmt: skip
        return c

    gate, up = product(x, w1, ids.shape[1]).chunk(2, dim=-1)
    outputs = product(torch.nn.functional.silu(gate) * up, w2, 1).view(*ids.shape, -1)
    return (outputs * gates[..., None].to(x.dtype)).sum(1)
