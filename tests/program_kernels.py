"""A program for the tests of `capture`, `tune` and `run`. Without a GPU it runs on Triton's interpreter."""

import multiprocessing
import os
import signal
import sys

import torch
import triton
import triton.language as tl

DEVICE = "cpu" if triton.knobs.runtime.interpret else "cuda"
FACTOR = tl.constexpr(2.0)
POOL_ROWS = 1 << 20  # of 32 floats, so 128 MiB


@triton.jit
def scaled(values):
    return values * FACTOR


@triton.jit
def doubled(out, x, n, stride, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, scaled(tl.load(x + i * stride, i < n)), i < n)


@triton.jit
def row_sums(out, x, rows, columns, BLOCK: tl.constexpr):
    """One block must hold all of `rows * columns`."""
    i = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + i, (i < rows * columns) & (i // columns < rows), 0.0)))


@triton.jit
def block_sums(out, x, n, BLOCK: tl.constexpr):
    """What it writes depends on its block, though the total does not."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + i, i < n, 0.0)))


@triton.jit
def gathered(out, pool, slots, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Another block adds the rows up in another order."""
    columns, total = tl.arange(0, 32), tl.zeros((32,), tl.float32)
    for start in range(0, COUNT, BLOCK):
        i = start + tl.arange(0, BLOCK)
        rows = pool + tl.load(slots + i, i < COUNT, 0)[:, None] * 32 + columns[None, :]
        total += tl.sum(tl.load(rows, (i < COUNT)[:, None], 0.0), 0)
    tl.store(out + columns, total)


@triton.jit
def ragged(out, x, lengths, BLOCK: tl.constexpr):
    """Is wrong with a block of 4 if a length is no multiple of that, and with 32 from its second block on."""
    start, length = 0, tl.load(lengths + tl.program_id(0))
    while start < length:
        i = start + tl.arange(0, BLOCK)
        fault = (BLOCK == 4) * (length % 4) + (BLOCK == 32) * start
        tl.store(out + tl.program_id(0) * 64 + i, tl.load(x + i, i < length) + fault, i < length)
        start += BLOCK


@triton.jit
def negated(out, x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, -tl.load(x + i, i < n), i < n)


@triton.jit
def squared(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < n) * tl.load(x + i, i < n), i < n)


@triton.jit
def through_table(table, BLOCK: tl.constexpr):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK), 1.0)


def first_is_fastest():
    times = iter(range(1, 100))
    return lambda launch, quantiles: [launch(), float(next(times))][1:] * 3


tuned = triton.autotune([triton.Config({"BLOCK": e}) for e in (16, 8)], ["n"], do_bench=first_is_fastest())(negated)


def rand(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def double(n=50, x=None, block=16):
    """The input is every second element of a storage, from its third on."""
    x = rand(2 * n + 2)[2::2] if x is None else x
    out = torch.zeros(n, device=DEVICE)
    doubled[(triton.cdiv(n, block),)](out, x, n, 2, BLOCK=block)
    return torch.equal(out, 2 * x)


def sum_rows(rows=3, columns=5):
    x, out = rand(rows * columns), torch.zeros(1, device=DEVICE)
    row_sums[(1,)](out, x, rows, columns, BLOCK=64)
    return torch.allclose(out, x.sum(), atol=1e-5)


def negate(n=40):
    x, out = rand(n), torch.zeros(n, device=DEVICE)
    tuned[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](out, x, n)
    return torch.equal(out, -x)


def in_a_child():
    pool, slots = torch.zeros(POOL_ROWS, 32, device=DEVICE), torch.arange(16, device=DEVICE) * 60_001
    pool[slots] = rand(16, 32)
    gathered[(1,)](torch.zeros(32, device=DEVICE), pool, slots, COUNT=16, BLOCK=8)
    os.kill(os.getpid(), signal.SIGKILL)


def main():
    child = multiprocessing.get_context("fork").Process(target=in_a_child)
    child.start()
    child.join()
    right = [double(x=torch.zeros(102, device=DEVICE)[2::2])]  # a warm-up
    for _ in range(4):
        right += [double(), sum_rows(), negate()]
        block_sums[(4,)](torch.zeros(16, device=DEVICE), rand(64), 64, BLOCK=16)
        squared[(4,)](torch.ones(64, device=DEVICE), 64, BLOCK=16)
        through_table[(1,)](torch.tensor([(x := rand(16)).data_ptr()], device=DEVICE), BLOCK=16)
        right.append(bool((x == 1).all()))
    ragged[(2,)](torch.zeros(128, device=DEVICE), rand(64), torch.tensor([20, 16], device=DEVICE), BLOCK=8)
    print("right" if all(right) else "wrong")
    sys.exit(3)


if __name__ == "__main__":
    main()
