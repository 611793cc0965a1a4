"""Finding how close the baseline itself is to the exact answer. A candidate that is about as close passes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from truetune.core.memory import Region
from truetune.verify.buffer import Buffer
from truetune.verify.errors import Yardstick, measure

Widened = tuple[str, Mapping[str, Region]]  # the wider type, and the whole outputs by name, each in its own type


@dataclass(frozen=True)
class Baseline:
    """What a check may do with the baseline, on the checker's arrays."""

    launch: Callable[[], object]
    widened: Callable[[], Widened | None] | None  # runs it in a wider type, if that can be done
    # The outputs that were adopted are a candidate's, and it is the baseline that is being compared with them.
    is_swapped: bool = False


def can_have_yardstick(buffer: Buffer, baseline: Baseline) -> bool:
    """Return whether an output may be judged by the baseline's errors. Not if the user gave a tolerance for it."""
    has_default_tolerance = buffer.dtype.kind == "f" and not buffer.spec.tolerance
    has_exact = buffer.spec.expected is not None or baseline.widened is not None
    return has_default_tolerance and has_exact and bool(buffer.size and buffer.rtol) and not buffer.spec.partial


def find_yardsticks(
    outputs: Sequence[Buffer], baseline: Baseline, prepare: Callable[[], None], collect: Callable[[], None]
) -> dict[Buffer, Yardstick]:
    """Run the baseline, and measure its errors against the reference or against itself in a wider type.

    `prepare` makes the arrays ready for a launch, and `collect` ends one.
    """

    def is_referenced(buffer: Buffer) -> bool:
        return buffer.spec.expected is not None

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

    outputs = [each for each in outputs if is_referenced(each) or exact(each)]
    if not outputs:
        return {}
    prepare()
    baseline.launch()
    collect()
    found = {}
    for buffer in outputs:
        right = buffer.expected[0] if is_referenced(buffer) else buffer.exact
        assert right
        skip = buffer.left_out(buffer.data, 0)
        found[buffer] = right, measure(buffer, buffer.data, right, skip)
    yardsticks = {}
    for buffer, (right, errors) in found.items():
        if not is_referenced(buffer):
            yardsticks[buffer] = Yardstick(right, f"the baseline run in {buffer.exact_type}", errors, is_rounding=True)
            continue
        # A baseline that is far from the reference may simply be wrong, unless it comes close in a wider type.
        wide = None if errors.share <= 1 else exact(buffer)
        is_rounding = errors.share <= 1 or bool(wide and measure(buffer, wide, right, None).share <= 1)
        yardsticks[buffer] = Yardstick(right, "the reference", errors, is_rounding)
    return yardsticks
