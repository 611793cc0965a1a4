"""One step of decoding over a paged cache that takes a share of the GPU, for large_calls.py."""

import torch
import triton
import triton.language as tl

BATCH, HEADS, WIDTH, PAGE, LENGTH = 64, 8, 128, 16, 1024


def arguments(share, seed=0):
    generator = torch.Generator("cuda").manual_seed(seed)
    pages = int(share * torch.cuda.mem_get_info()[1]) // (2 * 2 * PAGE * HEADS * WIDTH)
    q, keys, values = (
        torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(generator=generator)
        for shape in [(BATCH, HEADS, WIDTH), *[(pages, PAGE, HEADS, WIDTH)] * 2]
    )
    table = torch.randint(pages, (BATCH, LENGTH // PAGE), device="cuda", generator=generator)
    return {"q": q, "keys": keys, "values": values, "table": table}


def reference(q, keys, values, table):
    k, v = (each[table].flatten(1, 2).float() for each in (keys, values))
    weights = (torch.einsum("bhd,bthd->bht", q.float(), k) / WIDTH**0.5).softmax(-1)
    return torch.einsum("bht,bthd->bhd", weights, v)


@triton.jit
def decode(
    out,
    q,
    keys,
    values,
    table,
    length,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    own = (row * HEADS + head) * WIDTH + columns
    query = tl.load(q + own).to(tl.float32) / WIDTH**0.5
    largest, total, result = -float("inf"), 0.0, tl.zeros([WIDTH], tl.float32)
    for start in range(0, length, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        pages = tl.load(table + row * (length // PAGE) + tokens // PAGE)
        at = ((pages * PAGE + tokens % PAGE) * HEADS + head)[:, None] * WIDTH + columns[None, :]
        scores = tl.sum(tl.load(keys + at).to(tl.float32) * query[None, :], 1)
        new_largest = tl.maximum(largest, tl.max(scores, 0))
        weights, shrink = tl.exp(scores - new_largest), tl.exp(largest - new_largest)
        result = result * shrink + tl.sum(weights[:, None] * tl.load(values + at).to(tl.float32), 0)
        largest, total = new_largest, total * shrink + tl.sum(weights, 0)
    tl.store(out + own, result / total)


def attend(q, keys, values, table, BLOCK, num_warps):
    out = torch.empty_like(q)
    decode[BATCH, HEADS](out, q, keys, values, table, LENGTH, HEADS, WIDTH, PAGE, BLOCK, num_warps=num_warps)
    return out
