"""A small decoder with three Triton kernels, none of which has a tuner. It knows nothing of truetune.

    truetune capture -- python serve.py
    truetune tune captured
    truetune run --measure -- python serve.py

Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def normalize(out, x, width, BLOCK: tl.constexpr):
    """One block holds a whole row, so it cannot shrink."""
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, inside, 0.0)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / width + 1e-6), inside)


@triton.jit
def attend(out, queries, cache, slots, lengths, LONGEST: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Each request reads its own slots of a cache, a block at a time."""
    request, columns = tl.program_id(0), tl.arange(0, WIDTH)
    query, length = tl.load(queries + request * WIDTH + columns), tl.load(lengths + request)
    top, total, mixed = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((WIDTH,), tl.float32)
    for start in range(0, LONGEST, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        slot = tl.load(slots + request * LONGEST + tokens, tokens < length, 0)
        keys = tl.load(cache + slot[:, None] * WIDTH + columns[None, :])
        scores = tl.where(tokens < length, tl.sum(keys * query[None, :], 1) / WIDTH, -1e30)
        new_top = tl.maximum(top, tl.max(scores))
        weights, kept = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * kept + tl.sum(weights)
        mixed = mixed * kept + tl.sum(keys * weights[:, None], 0)
        top = new_top
    tl.store(out + request * WIDTH + columns, mixed / total)


@triton.jit
def gate(x, update, n, BLOCK: tl.constexpr):
    """Its grid is a tuple that was computed from the block."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    new = tl.load(update + i, i < n)
    tl.store(x + i, tl.load(x + i, i < n) + new / (1 + tl.exp(-new)), i < n)


def main():
    on_gpu = torch.cuda.is_available() and not triton.knobs.runtime.interpret
    requests, longest, width, steps = (64, 4096, 128, 200) if on_gpu else (2, 32, 32, 20)
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        cache, mixing = torch.randn(requests * longest, width), torch.randn(width, width) / width
        slots, lengths = torch.randperm(requests * longest), torch.randint(longest // 2, longest, (requests,))
        x, queries, mixed = torch.randn(requests, width), torch.empty(requests, width), torch.empty(requests, width)
    for _ in range(steps):
        normalize[(requests,)](queries, x, width, BLOCK=triton.next_power_of_2(width))
        attend[(requests,)](mixed, queries, cache, slots, lengths, longest, WIDTH=width, BLOCK=8)
        gate[(triton.cdiv(x.numel(), 16),)](x, mixed @ mixing, x.numel(), BLOCK=16)
    print(f"mean square: {x.square().mean():.3f}")


if __name__ == "__main__":
    main()
