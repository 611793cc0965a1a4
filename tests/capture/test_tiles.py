"""Which sizes a kernel's source allows for its tile, whatever a check on one call would say."""

import textwrap

import pytest

from truetune.capture.tiles import grid_for, holds_for_a_kind, tiles_of, why_unsafe
from truetune.capture.usage import usage_of

VALUES = {"m": 100, "n": 24, "B": 64, "PAGE": 64, "RAGGED": False}
ANY, ONLY_THIS_CALL, NEVER = "calls of its kind", "that call", "never"

# Each has a body, and what a smaller and a larger block may serve.
KERNELS = {
    "masked blocks of the grid": ("i = tl.program_id(0) * B + tl.arange(0, B)\ntl.store(x + i, 1, i < m)", ANY, ANY),
    "blocks without a mask": (
        "tl.store(x + tl.program_id(0) * B + tl.arange(0, B), 1)",
        ONLY_THIS_CALL,
        ONLY_THIS_CALL,
    ),
    "one block for a row": ("i = tl.arange(0, B)\ntl.store(x + i, 1, i < n)", ONLY_THIS_CALL, NEVER),
    "one block for a length in memory": ("i = tl.arange(0, B)\ntl.store(x + i, 1, i < tl.load(t))", NEVER, NEVER),
    "the same in a function that it calls": ("fill(x, tl.minimum(tl.load(t), n), B)", NEVER, NEVER),
    "the same in a branch that is off": (
        "length = n\nif RAGGED:\n    length = tl.load(t)\nfill(x, length, B)",
        ONLY_THIS_CALL,
        NEVER,
    ),
    "a loop to a length in memory": (
        "end = tl.load(t)\nfor s in range(0, end, B):\n    i = s + tl.arange(0, B)\n    tl.store(x + i, 1, i < end)",
        ANY,
        ANY,
    ),
    "the same with while": (
        "s, end = 0, tl.load(t)\nwhile s < end:\n"
        "    i = s + tl.arange(0, B)\n    tl.store(x + i, 1, i < end)\n    s += B",
        ANY,
        ANY,
    ),
    "the same without a mask": (
        "for s in range(0, tl.load(t), B):\n    tl.store(x + s + tl.arange(0, B), 1)",
        ONLY_THIS_CALL,
        NEVER,
    ),
    "a loop that runs as often whatever the block": (
        "for k in range(n):\n    i = k * B + tl.arange(0, B)\n    tl.store(x + i, 1, i < tl.load(t))",
        NEVER,
        NEVER,
    ),
    "one page for each block": (
        "for s in range(0, m, B):\n    i = s + tl.arange(0, B)\n"
        "    tl.store(x + tl.load(t + s // PAGE) * PAGE + i % PAGE, 1, i < m)",
        NEVER,
        NEVER,
    ),
    "one page for each element": (
        "for s in range(0, m, B):\n    i = s + tl.arange(0, B)\n"
        "    tl.store(x + tl.load(t + i // PAGE) * PAGE + i % PAGE, 1, i < m)",
        ANY,
        ANY,
    ),
    "one scale for each block, to a length in memory": (
        "for s in range(0, tl.load(t), B):\n    i = s + tl.arange(0, B)\n"
        "    tl.store(x + i, tl.load(x + s // PAGE), i < tl.load(t))",
        NEVER,
        NEVER,
    ),
    "an expert for each block": (
        "p = tl.program_id(0)\ni = p * B + tl.arange(0, B)\ntl.store(x + tl.load(t + p) * m + i, 1, i < m)",
        NEVER,
        NEVER,
    ),
    "numbers of blocks in memory": ("i = tl.load(t) * B + tl.arange(0, B)\ntl.store(x + i, 1, i < m)", NEVER, NEVER),
    "a length for each row, on the axis of the blocks": (
        "p, c = tl.program_id(0), tl.cdiv(m, B)\ni = p % c * B + tl.arange(0, B)\n"
        "tl.store(x + i, 1, i < tl.load(t + p // c))",
        ANY,
        ANY,
    ),
    "a masked load, and a store that fills whole blocks": (
        "for s in range(0, m, B):\n    i = s + tl.arange(0, B)\n    tl.store(x + i, tl.load(t + i, i < m, 0))",
        ONLY_THIS_CALL,
        ONLY_THIS_CALL,
    ),
    "each program also clears a counter": (
        "p = tl.program_id(0)\ni = p * B + tl.arange(0, B)\ntl.store(x + i, 1, i < m)\ntl.store(t + p, 0, p < n)",
        ONLY_THIS_CALL,
        ONLY_THIS_CALL,
    ),
    "a scatter that its indices mask": (
        "i = tl.program_id(0) * B + tl.arange(0, B)\nj = tl.load(t + i, i < m, -1)\ntl.store(x + j, 1, mask=j >= 0)",
        ANY,
        ANY,
    ),
    "a stride over the grid, by its size": (
        "for s in range(tl.program_id(0) * B, m, tl.num_programs(0) * B):\n"
        "    i = s + tl.arange(0, B)\n    tl.atomic_add(x + i, 1, i < m)",
        ANY,
        ANY,
    ),
    "the same by a constant": (
        "for s in range(tl.program_id(0) * B, m, 4 * B):\n"
        "    i = s + tl.arange(0, B)\n    tl.atomic_add(x + i, 1, i < m)",
        ONLY_THIS_CALL,
        ONLY_THIS_CALL,
    ),
    "the same by an argument, with while": (
        "p = tl.program_id(0)\nwhile p * B < m:\n"
        "    i = p * B + tl.arange(0, B)\n    tl.atomic_add(x + i, 1, i < m)\n    p += n",
        ONLY_THIS_CALL,
        ONLY_THIS_CALL,
    ),
    "the same into one sum": (
        "total = 0\nfor s in range(tl.program_id(0) * B, m, n):\n"
        "    i = s + tl.arange(0, B)\n    total += tl.load(t + i, i < m)\ntl.atomic_add(x, tl.sum(total))",
        ONLY_THIS_CALL,
        ONLY_THIS_CALL,
    ),
    "the same to a length in memory": (
        "end = tl.load(t)\nfor s in range(tl.program_id(0) * B, end, 4 * B):\n"
        "    i = s + tl.arange(0, B)\n    tl.atomic_add(x + i, 1, i < end)",
        NEVER,
        NEVER,
    ),
    "a stride over the blocks that equals the grid": (
        "for p in range(tl.program_id(0), tl.cdiv(m, B), 2):\n"
        "    i = p * B + tl.arange(0, B)\n    tl.store(x + i, 1, i < m)",
        ANY,
        ANY,
    ),
    "a stride over the blocks that is longer than the grid": (
        "for p in range(tl.program_id(0), tl.cdiv(m, B), n):\n"
        "    i = p * B + tl.arange(0, B)\n    tl.store(x + i, 1, i < m)",
        ONLY_THIS_CALL,
        ONLY_THIS_CALL,
    ),
    "a loop over rows, in blocks of the grid": (
        "i = tl.program_id(0) * B + tl.arange(0, B)\nfor row in range(n):\n    tl.store(x + row * m + i, 1, i < m)",
        ANY,
        ANY,
    ),
    "a block of its own, from a window that slides": (
        "i, total = tl.program_id(0) * B + tl.arange(0, B), 0\nfor k in range(3):\n"
        "    total += tl.load(t + i + k, i + k < m)\ntl.store(x + i, total, i < m)",
        ANY,
        ANY,
    ),
    "a block pointer": (
        "p = tl.make_block_ptr(x, (m,), (1,), (tl.program_id(0) * B,), (B,), (0,))\n"
        "tl.store(p, 1, boundary_check=(0,))",
        ANY,
        ANY,
    ),
}


def tiles_in(body, grid=(2, 1, 1), values=VALUES):
    source = "def fill(x, end, SIZE):\n    i = tl.arange(0, SIZE)\n    tl.store(x + i, 1, i < end)\n"
    source += f"def kernel(x, t, m, n, B, PAGE, RAGGED):\n{textwrap.indent(body, '    ')}"
    return tiles_of(usage_of(source, tuple((name, VALUES[name]) for name in ("B", "PAGE", "RAGGED"))), values, grid)


@pytest.mark.parametrize("name", KERNELS)
def test_a_tile_serves_only_what_its_source_allows(name):
    body, *expected = KERNELS[name]
    tiles = tiles_in(body)

    def serves(size):
        if why_unsafe({"B": size}, tiles, VALUES):
            return NEVER
        assert size in tiles["B"].sizes
        return ANY if holds_for_a_kind(["B"], tiles) else ONLY_THIS_CALL

    assert list(tiles) == ["B"] and [serves(32), serves(128)] == expected


@pytest.mark.parametrize("mask", ["i < n", "i < m + 50", "i - 50 < m", "i // 3 < n", "i < tl.load(t)"])
def test_a_smaller_block_covers_all_that_the_kernel_stores_though_it_loads_less(mask):
    values = VALUES | {"m": 70, "n": 40 if "//" in mask else 120}
    body = f"i = tl.program_id(0) * B + tl.arange(0, B)\ntl.store(x + i, tl.load(t + i, i < m, 0), {mask})"

    assert grid_for({"B": 32}, tiles_in(body, values=values), values, (2, 1, 1)) == (4, 1, 1)


def test_a_smaller_block_adds_no_program_beyond_a_plain_bound():
    tiles = tiles_in(KERNELS["masked blocks of the grid"][0])

    assert grid_for({"B": 16}, tiles, VALUES, (2, 1, 1)) == (7, 1, 1)


def test_an_axis_that_holds_rows_and_blocks_keeps_its_rows():
    tiles = tiles_in(KERNELS["a length for each row, on the axis of the blocks"][0], grid := (7 * 2, 3, 1))

    assert [grid_for({"B": size}, tiles, VALUES, grid) for size in (16, 128)] == [(7 * 7, 3, 1), (7, 3, 1)]
