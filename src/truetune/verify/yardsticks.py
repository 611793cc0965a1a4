"""Finding how close the baseline itself is to the exact answer. A candidate that is about as close passes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from truetune.core.memory import Region
from truetune.verify.buffer import Buffer
from truetune.verify.chunks import copy_of
from truetune.verify.errors import Yardstick, measure
from truetune.verify.quantized import are_rounded_otherwise

Widened = tuple[str, Mapping[str, Region]]  # the wider type, and the whole outputs by name, each in its own type


@dataclass(frozen=True)
class BaselineRuns:
    """What a check may do with the baseline, on the checker's arrays."""

    launch: Callable[[], object]
    widened: Callable[[], Widened | None] | None  # runs it in a wider type, if that can be done
    # The outputs that were adopted are a candidate's, and it is the baseline that is being compared with them.
    is_swapped: bool = False


@dataclass
class Yardsticks:
    floats: dict[Buffer, Yardstick] = field(default_factory=dict)
    # Indices, flags and quantized values jump where a float is rounded otherwise, so their errors have no size. Such an
    # output has two right answers instead: the baseline's and the exact one. This is the one that is not `expected`.
    integers: dict[Buffer, Region] = field(default_factory=dict)


def can_have_yardstick(buffer: Buffer, baseline: BaselineRuns) -> bool:
    """Return whether an output may be judged by the baseline's errors. Not if the user gave a tolerance for it."""
    if buffer.spec.tolerance or buffer.spec.partial or not buffer.size:
        return False
    if buffer.dtype.kind != "f":
        return baseline.widened is not None
    return bool(buffer.rtol) and (_is_referenced(buffer) or baseline.widened is not None)


def find_yardsticks(
    outputs: Sequence[Buffer],
    buffers: Sequence[Buffer],
    baseline: BaselineRuns,
    prepare: Callable[[], None],
    collect: Callable[[], None],
) -> Yardsticks:
    """Run the baseline, and measure its errors against the reference or against itself in a wider type.

    `buffers` are all of the case's. `prepare` makes them ready for a launch, and `collect` ends one.
    """

    @functools.cache
    def widened() -> Widened | None:
        prepare()
        return baseline.widened() if baseline.widened else None

    def exact(buffer: Buffer) -> Region | None:
        if buffer.exact is None and (found := widened()):
            wider_type, wide_outputs = found
            if whole := wide_outputs.get(buffer.spec.name):
                buffer.exact = buffer.pool.written.gather(whole) if buffer.pool else whole
                buffer.exact_type = wider_type
        return buffer.exact

    yardsticks = Yardsticks()
    outputs = [each for each in outputs if _is_referenced(each) or exact(each)]
    if not outputs:
        return yardsticks
    prepare()
    baseline.launch()
    collect()

    # The baseline's outputs are read first, since a run in a wider type may overwrite them.
    measured, own = {}, {}
    for buffer in outputs:
        right = buffer.expected[0] if _is_referenced(buffer) else buffer.exact
        assert right
        if buffer.dtype.kind == "f":
            measured[buffer] = right, measure(buffer, buffer.data, right, buffer.left_out(buffer.data, 0))
        elif not _is_referenced(buffer):
            yardsticks.integers[buffer] = right
        elif buffer.memory.scan([buffer.error_probe(buffer.data, right)])[0].count:
            own[buffer] = copy_of(buffer.memory, buffer.data)

    # A baseline that is far from the reference may simply be wrong, unless it comes close in a wider type.
    for buffer, (right, errors) in measured.items():
        is_rounding, against = True, f"the baseline run in {buffer.exact_type}"
        if _is_referenced(buffer):
            against = "the reference"
            if errors.share > 1:
                wide = exact(buffer)
                is_rounding = bool(wide and measure(buffer, wide, right, None).share <= 1)
        yardsticks.floats[buffer] = Yardstick(right, against, errors, is_rounding)
    for buffer, values in own.items():
        if wide := exact(buffer):
            probe = buffer.error_probe(wide, buffer.expected[0])
            (tally,) = buffer.memory.scan([probe])
            if not tally.count or are_rounded_otherwise(buffer, probe, tally.count, buffers):
                yardsticks.integers[buffer] = values
    return yardsticks


def _is_referenced(buffer: Buffer) -> bool:
    return buffer.spec.expected is not None
