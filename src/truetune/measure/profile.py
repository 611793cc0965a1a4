"""Measurements that explain an op's time: its launches, the type of its arithmetic, and the memory's bandwidth."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from truetune.core.dtypes import dtype_named
from truetune.core.memory import Memory, Region
from truetune.core.timer import Clock, Launch
from truetune.verify.checker import Checker

_BYTES_TIMED, _MOST_REPEATS = 1 << 28, 256  # a timing repeats its copy up to so many bytes, but no more often than this
_TRIES, _GPU_TRIES = 3, 12  # timings, of which the fastest counts
_GPU_FACTOR = 8  # a GPU moves so many times more. That takes under a millisecond, so it is seldom interrupted
_CALLS, _CALLS_S = 5, 0.1  # so many calls are recorded, as far as they fit in this time


def typical_launches(clock: Clock, time: Callable[[int], list[float]]) -> list[Launch] | None:
    """Return the launches of the call of median length. `time(count)` must time that many calls."""

    def some_calls() -> None:
        (first_s,) = time(1)
        if more := min(_CALLS - 1, int(_CALLS_S / first_s)):
            time(more)

    if not (calls := clock.launches_during(some_calls)):
        return None
    calls.sort(key=lambda call: max(each.end_ns for each in call) - call[0].start_ns if call else 0)
    return calls[(len(calls) - 1) // 2]


def arithmetic_of(checker: Checker, rtol: float) -> str:
    """Return the wider type of the two largest inputs, which is what their product is computed in.

    `rtol` is the rounding that the op's own code shows. It tells TF32 from float32.
    """
    numbers = [
        each for each in checker.passed if each.role.is_input and (each.dtype.kind == "f" or each.dtype.size == 1)
    ]
    largest = sorted(numbers, key=lambda each: each.spec.size)[-2:]
    if not largest:
        return "float32"
    widest = max(largest, key=lambda each: each.dtype.size)
    if widest.dtype.size == 1:
        return "float8" if widest.dtype.kind == "f" else "int8"
    if widest.dtype.size == 4:
        return "tf32" if rtol > dtype_named("float32").tolerance else "float32"
    return "float64" if widest.dtype.size == 8 else widest.layout.dtype


def bandwidth(memory: Memory, clock: Clock, size: int) -> float:
    """Return the bytes read and written in a second, by copying within `size` bytes. A CPU may use all its cores."""
    whole, cores = memory.allocate(size), len(os.sched_getaffinity(0)) if memory.on_host else 1
    memory.fill(whole, 1)
    repeats = min(max(_BYTES_TIMED * (1 if memory.on_host else _GPU_FACTOR) // size, 1), _MOST_REPEATS)

    def copy(part: Region) -> None:
        half = part.size // 2
        for _ in range(repeats):
            memory.copy(part.part(0, half), part.part(half, half))

    def seconds(threads: int) -> float:
        share = size // threads // 512 * 512
        parts = [whole.part(index * share, share) for index in range(threads)]

        def copy_all() -> None:
            list(map(copy, parts) if threads == 1 else pool.map(copy, parts))

        return clock.seconds_of(copy_all, wait=lambda: memory.download(whole.part(0, 1))) / (threads * share)

    tries = _TRIES if memory.on_host else _GPU_TRIES
    with ThreadPoolExecutor(cores) as pool:
        return repeats / min(seconds(threads) for threads in {1, cores} for _ in range(tries))
