"""The size of `TempStorage` for CUB 3.0's block radix sort, scan and reduce, member by member."""

from truetune.resources.checks import choice, scalar_bytes, whole
from truetune.resources.devices import BLOCK_THREADS, WARP_THREADS
from truetune.resources.layout import EMPTY, TypeSize, array, ceil_div, scalar, struct, union

SORT_ELEMENTS = 65_535  # a sort counts its keys in 16 bits

_SCANS = ("raking", "raking_memoize", "warp_scans")
_REDUCTIONS = ("raking", "raking_commutative_only", "warp_reductions")
_BANKS = 32
_WIDEST_WORD_BYTES = 16
_MOST_RADIX_BITS = 30  # the number of digits is an int


def radix_sort_bytes(threads: int, items: int, key_bytes: int, value_bytes: int = 0, radix_bits: int = 4) -> int:
    """Return the shared memory of a `cub::BlockRadixSort` with `items` keys in each thread.

    `value_bytes` is 0 for keys alone.

    >>> radix_sort_bytes(128, 4, key_bytes=4), radix_sort_bytes(128, 16, key_bytes=4, value_bytes=8)
    (4640, 16896)
    """
    return radix_sort_layout(threads, items, key_bytes, value_bytes, radix_bits).size_bytes


def scan_bytes(threads: int, item_bytes: int, algorithm: str) -> int:
    """Return the shared memory of a `cub::BlockScan`: "raking", "raking_memoize" or "warp_scans".

    >>> scan_bytes(256, 4, "raking"), scan_bytes(256, 4, "warp_scans")
    (1184, 64)
    """
    return scan_layout(threads, item_bytes, algorithm).size_bytes


def reduce_bytes(threads: int, item_bytes: int, algorithm: str) -> int:
    """Return the shared memory of a `cub::BlockReduce`: "raking", "raking_commutative_only" or "warp_reductions".

    >>> reduce_bytes(256, 4, "warp_reductions")
    44
    """
    return reduce_layout(threads, item_bytes, algorithm).size_bytes


def radix_sort_layout(threads: int, items: int, key_bytes: int, value_bytes: int, radix_bits: int) -> TypeSize:
    """Return a sort's storage. Ranking the keys and exchanging them use the same memory, one after the other."""
    threads = whole("threads", threads, 1, BLOCK_THREADS)
    items = whole("items", items, 1)
    moved_bytes = max(scalar_bytes("key_bytes", key_bytes), whole("value_bytes", value_bytes, 0))
    digits = 1 << whole("radix_bits", radix_bits, 1, _MOST_RADIX_BITS)
    counters = array(scalar(4), threads * (digits // 2 + 1))  # two to a word, and a word of padding
    rank = struct(counters, scan_layout(threads, 4, "warp_scans"), align_bytes=16)
    elements = threads * items
    padding_elements = elements // _BANKS if items > 4 and _is_power_of_two(items) else 0
    exchange = struct(array(TypeSize(moved_bytes, 1), elements + padding_elements), align_bytes=16)
    return union(rank, exchange)


def scan_layout(threads: int, item_bytes: int, algorithm: str) -> TypeSize:
    """Return a scan's storage. If the last warp is partial, CUB uses raking even when asked for warp scans."""
    threads = whole("threads", threads, 1, BLOCK_THREADS)
    item = scalar(scalar_bytes("item_bytes", item_bytes))
    if choice("scan algorithm", algorithm, _SCANS) == "warp_scans" and threads % WARP_THREADS == 0:
        warps = threads // WARP_THREADS
        size_bytes = struct(array(item, warps), array(EMPTY, warps), item, align_bytes=32).size_bytes
        return TypeSize(size_bytes, _WIDEST_WORD_BYTES)  # TempStorage is an array of words, so alignment stops there
    rakers, grid = _raking(threads, item)
    warp_scan = EMPTY if _is_power_of_two(rakers) else array(item, _warp_cells(rakers))
    return struct(warp_scan, grid, item)


def reduce_layout(threads: int, item_bytes: int, algorithm: str) -> TypeSize:
    """Return a reduction's storage."""
    threads = whole("threads", threads, 1, BLOCK_THREADS)
    item = scalar(scalar_bytes("item_bytes", item_bytes))
    if choice("reduce algorithm", algorithm, _REDUCTIONS) == "warp_reductions":
        warps = ceil_div(threads, WARP_THREADS)
        return struct(array(_warp_reduce(min(threads, WARP_THREADS), item), warps), array(item, warps), item)
    rakers, grid = _raking(threads, item)
    raking = union(_warp_reduce(rakers, item), grid)
    if algorithm == "raking":
        return raking
    _, others_grid = _raking(max(1, threads - WARP_THREADS), item)  # the first warp keeps its items in registers
    return union(struct(EMPTY, others_grid), raking)


def _raking(threads: int, item: TypeSize) -> tuple[int, TypeSize]:
    """Return the number of raking threads, and the shared array in which each of them scans one segment."""
    segment_elements = ceil_div(threads, WARP_THREADS)
    rakers = ceil_div(threads, segment_elements)
    if segment_elements > 2 and segment_elements % 2 == 0:
        segment_elements += 1
    return rakers, struct(array(item, rakers * segment_elements), align_bytes=16)


def _warp_reduce(lanes: int, item: TypeSize) -> TypeSize:
    if _is_power_of_two(lanes):
        return EMPTY
    return struct(array(item, _warp_cells(lanes)), array(scalar(1), _warp_cells(lanes)))


def _warp_cells(lanes: int) -> int:
    """Return the elements that a warp needs when it cannot shuffle: its own, and room for the longest step."""
    return lanes + (1 << (lanes.bit_length() - 1))


def _is_power_of_two(count: int) -> bool:
    return count.bit_count() == 1
