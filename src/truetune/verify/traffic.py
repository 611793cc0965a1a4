"""The least bytes that an op must move: each input read once, and each output written once."""

import math
from collections.abc import Callable, Container
from random import Random
from time import perf_counter

from truetune.core.arguments import Role
from truetune.core.explanation import Traffic
from truetune.core.memory import Memory
from truetune.verify.buffer import Buffer
from truetune.verify.checker import Checker
from truetune.verify.chunks import copy_of

_MINOR = 0.05  # an array that is less than this share of all bytes counts whole, since it changes little
_MOSTLY = 0.9  # an input that is also written, but less than this share of it, may be read only in part
_SPOT = 1024  # bytes of an input that are overwritten, to see whether the outputs depend on them
_GARBAGE = 0xFF, 0x7B  # NaN and a huge number in every float type. A maximum may ignore one, but not both
_FEWEST_SPOTS, _MOST_SPOTS, _SPOTS_S = 4, 24, 0.25  # for each input, as many as fit in about so many seconds in all


def traffic_of(memory: Memory, checker: Checker, launch: Callable[[], object], untimed: Container[str] = ()) -> Traffic:
    """Count the bytes, after testing that the op reads each large input all over.

    `untimed` names outputs that are no part of the op's time. The checker must hold the right outputs.
    """
    outputs = [each for each in checker.outputs if each.name not in untimed]

    def run(corrupt: Callable[[], object] = lambda: None) -> int:
        """Return how many elements come out wrong."""
        for buffer in checker.buffers.values():
            buffer.prepare(0)
        corrupt()
        launch()
        checker.collect()
        probes = [each.error_probe(each.data, each.expected[0]) for each in outputs]
        return sum(tally.count for tally in memory.scan(probes))

    start, usually_wrong = perf_counter(), run()
    run_s = perf_counter() - start
    written = {each: _written(memory, checker, each) for each in outputs}
    inputs = [each for each in checker.passed if each.role.is_input]
    read = {each: _extent(each) for each in inputs}
    large = [each for each in inputs if read[each] > _MINOR * (sum(read.values()) + sum(written.values()))]
    spots = int(min(max(_SPOTS_S / run_s / max(len(large), 1), _FEWEST_SPOTS), _MOST_SPOTS))
    partly_read = []
    for buffer in large:
        if buffer in written and written[buffer] < _MOSTLY * read[buffer]:
            partly_read.append(buffer.name)  # garbage in a spot would stay in the output, whether it is read or not
        elif buffer.dtype.kind == "f" or buffer.dtype.size == 1:  # a wider integer may be an index, which would fault
            are_read = [_affects_outputs(memory, buffer, at, run, usually_wrong) for at in _spots(buffer, spots)]
            if not any(are_read) and buffer in written:
                read[buffer] = 0  # it is only overwritten
            elif not all(are_read):
                partly_read.append(buffer.name)
    checker.settle()
    checker.repair()
    total = sum(read.values()) + sum(written.values())
    return Traffic(None if partly_read else total, partly_read)


def _extent(buffer: Buffer) -> int:
    return min(math.prod(buffer.layout.shape) * buffer.layout.itemsize, buffer.spec.size)


def _written(memory: Memory, checker: Checker, buffer: Buffer) -> int:
    if buffer.spec.returned:
        regions, address = (each.place.region for each in checker.passed), buffer.data.address
        is_a_view = any(each.address <= address < each.address + each.size for each in regions)
        return 0 if is_a_view else _extent(buffer)
    if buffer.role is Role.OUT and not buffer.spec.partial:
        return _extent(buffer)
    return memory.scan([buffer.change_probe()])[0].count * buffer.dtype.size


def _spots(buffer: Buffer, count: int) -> list[int]:
    """Return an offset in each of `count` equal parts of an array."""
    random, last = Random(0), max(buffer.spec.size - _SPOT, 0)
    return [int((part + random.random()) / count * last) // 16 * 16 for part in range(count)]


def _affects_outputs(memory: Memory, buffer: Buffer, at: int, run: Callable[..., int], usually_wrong: int) -> bool:
    spot = buffer.place.region.part(at, min(_SPOT, buffer.spec.size))
    if buffer.role is not Role.IN:
        buffer.restore()
    kept = copy_of(memory, spot)
    try:
        return any(run(lambda byte=byte: memory.fill(spot, byte)) > usually_wrong for byte in _GARBAGE)
    finally:
        memory.copy(spot, kept)
