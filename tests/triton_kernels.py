"""Kernels for the tests of Triton. They run on a GPU where there is one, and else on Triton's interpreter."""

import time

import pytest

import truetune as tt

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language

DEVICE = "cpu" if triton.knobs.runtime.interpret or not torch.cuda.is_available() else "cuda"
N = 1024

if triton.knobs.runtime.interpret:
    from triton.runtime.interpreter import interpreter_builder

    torch.set_num_threads(1)  # on busy cores, its threads wait for each other far longer than they work
    vars(interpreter_builder.options)["sanitize_overflow"] = False  # a third of a launch, and only for TRITON_DEBUG


def rand(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), device="cpu").to(DEVICE, dtype)


def configs(name, *values, **options):
    return [triton.Config({name: value}, **options) for value in values]


def tuned(kernel, *blocks, key=("n",), **options):
    return tt.autotune(configs("BLOCK", *blocks or (128, 512)), key, **options)(kernel)


def added(kernel, n=N, grid=None, dtype=torch.float32):
    x, y = rand(n, dtype=dtype), rand(n, 1, dtype=dtype).flatten()
    out = torch.zeros_like(x)
    kernel[grid or blocks_of(n)](out, x, y, n)
    return torch.equal(out, x + y)


def until_tuned(kernel, call):
    """Call until the kernel has another pick, and return how often."""
    picks, calls, end = len(kernel.cache), 0, time.monotonic() + 120
    while len(kernel.cache) == picks:
        assert time.monotonic() < end, "it was never tuned"
        call()
        calls += 1
    return calls


def timed(times, name="BLOCK"):
    """Return `configs` and a `do_bench` under which each value takes the time that is given for it."""
    launched = []

    def do_bench(launch, quantiles):
        launch()
        return [float(times[launched[-1]])] * len(quantiles)

    return {"configs": configs(name, *times, pre_hook=lambda named: launched.append(named[name])), "do_bench": do_bench}


def blocks_of(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.jit
def add(out, x, y, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 32, "32 is not supported")
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + i, i < n)
    if y is not None:
        total += tl.load(y + i, i < n)
    tl.store(out + i, total, i < n)


@triton.jit
def add_half(out, x, y, OFFSET: tl.constexpr):
    i = OFFSET + tl.arange(0, 512)
    tl.store(out + i, tl.load(x + i) + tl.load(y + i))


@triton.jit
def increment(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < n) + 1, i < n)


@triton.jit
def accumulate(total, x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + i, i < n, 0)))


@triton.jit
def partial_sums(total, parts, x, n, BLOCK: tl.constexpr):
    part = tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)))
    tl.store(parts + tl.program_id(0), part)
    tl.atomic_add(total, part)


@triton.jit
def block_maxima(parts, x, n, BLOCK: tl.constexpr):
    tl.store(parts + tl.program_id(0), tl.max(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))


@triton.jit
def strided_double(out, x, out_stride, x_stride, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i * out_stride, 2 * tl.load(x + i * x_stride, i < n), i < n)


@triton.jit
def faulty(out, x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i, i < n)
    if BLOCK == 64:
        values += 1
    if BLOCK == 256:
        out += 2**45
    tl.store(out + i, values, i < n)


@triton.jit
def through_table(table, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(x + i, tl.load(x + i, i < n) + 1, i < n)


@triton.jit
def described_double(out, x, BLOCK: tl.constexpr):
    row = tl.program_id(0) * BLOCK
    out.store([row, 0], 2 * x.load([row, 0]))


@triton.jit
def matmul(c, a, b, N: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr, SPLIT: tl.constexpr):
    i, k = tl.arange(0, N), tl.program_id(0) * STEP + tl.arange(0, STEP)
    left, right = a + i[:, None] * K + k[None, :], b + k[:, None] * N + i[None, :]
    total = tl.zeros((N, N), tl.float32)
    for _ in range(0, K, STEP * SPLIT):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += STEP * SPLIT
        right += STEP * SPLIT * N
    if SPLIT == 1:
        tl.store(c + i[:, None] * N + i[None, :], total.to(c.dtype.element_ty))
    else:
        tl.atomic_add(c + i[:, None] * N + i[None, :], total.to(c.dtype.element_ty))


@triton.jit
def winding(first, second, third, fourth, n, BLOCKS: tl.constexpr):
    i = 0
    source, target = first, second
    while i < n:
        tl.store(target, tl.load(source))
        source += 1
        target += 1
        i += 1
    if n > 3:
        source += 1
        chosen = third + tl.load(source).to(tl.int32)
    else:
        chosen = third
    tl.store(chosen, tl.load(source))
    if BLOCKS:
        block = tl.make_block_ptr(fourth, (n,), (1,), (0,), (16,), (0,))
        for _ in range(n):
            tl.store(block, tl.zeros((16,), tl.float32))
            block = tl.advance(block, (16,))
    else:
        tl.store(fourth, 0)


@triton.jit
def narrowing(out, x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i)
    if BLOCK == 256:
        value = value.to(tl.float16).to(tl.float32)
    tl.store(out + i, 2 * value)


@triton.jit
def block_sums(out, x, POLICY: tl.constexpr):
    i = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + i, eviction_policy=POLICY)))


@triton.jit
def eight_bit_product(out, x, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    value = tl.load(x + i).to(tl.float8e5)
    tl.store(out + i, tl.dot(value, value))


@triton.jit
def gathered(y, rolled, places):
    i = tl.arange(0, 64)
    tl.store(y + i, tl.load(rolled + tl.load(places + i)))


@triton.jit
def copy_with_policy(y, x, POLICY: tl.constexpr):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + i, tl.load(x + i, eviction_policy=POLICY))


@triton.jit
def row_sums(out, x, BLOCK: tl.constexpr):
    """Rows have 96 elements, so a BLOCK of 64 drops the last 32."""
    total = tl.zeros((BLOCK,), tl.float32)
    for step in tl.static_range(96 // BLOCK):
        total += tl.load(x + tl.program_id(0) * 96 + step * BLOCK + tl.arange(0, BLOCK))
    tl.store(out + tl.program_id(0), tl.sum(total))


@triton.jit
def copy_pair(pair, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(pair[0] + i, tl.load(pair[1] + i))


@triton.jit
def applies(out, x, F: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, F(tl.load(x + i)))


@triton.jit
def either_way(x, table, n):
    if n > 3:
        tl.store(x + n + 1 + n, 1.0)
    else:
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 2.0)


@triton.jit
def at_address(address, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = address.to(tl.int64).to(tl.pointer_type(tl.float32))
    tl.store(x + i, tl.load(x + i, i < n) + 1, i < n)


@triton.jit
def grouped_copy(outs, xs, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    out = tl.load(outs + tl.program_id(1)).to(tl.pointer_type(tl.float32))
    x = tl.load(xs + tl.program_id(1)).to(tl.pointer_type(tl.float32))
    tl.store(out + i, tl.load(x + i, i < n) + (BLOCK == 64), i < n)


@triton.jit
def bump_rows(pool, rows, WRONG: tl.constexpr):
    i = tl.load(rows + tl.program_id(0)) * 1024 + tl.arange(0, 1024)
    tl.store(pool + i + (WRONG == 1) * 65536, tl.load(pool + i) + 1 + (WRONG == 2))


@triton.jit
def square(out, x, BLOCK: tl.constexpr):
    row, each = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 32)
    left, right = tl.load(x + row * 32 + each), tl.load(x + each[:, None] * 32 + each)
    tl.store(out + row * 32 + each, tl.dot(left, right, input_precision="ieee"))


@triton.jit
def increment_all(*tensors):
    for index in tl.static_range(len(tensors)):
        at = tensors[index] + tl.arange(0, 256)
        tl.store(at, tl.load(at) + 1)


@triton.jit
def atomic_copy(out, x, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_store(out + i, tl.atomic_load(x + i) + (BLOCK == 64))
