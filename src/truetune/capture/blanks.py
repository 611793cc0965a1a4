"""Whether a call's values can show a wrong config. On constants, NaN or empty tensors, most agree."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from truetune.capture.access import Access
from truetune.capture.call import LiveCall, Span
from truetune.core.dtypes import DType, dtype_named
from truetune.core.memory import Memory, Probe, Test
from truetune.verify.buffer import Buffer
from truetune.verify.samples import sample_of


class Blanks(NamedTuple):
    is_void: bool = False  # the check proved nothing
    values: Mapping[str, float] = {}  # the spans that were read and held one value, with that value; NaN counts as 0


def _dtype(span: Span) -> DType:
    return dtype_named(next(iter(span.members.values())).dtype)


def _constant(span: Span, memory: Memory) -> float:
    """Return the value that fills a span's tensors, to judge by a sample; or 0 if they hold several."""
    dtype, layouts = _dtype(span), span.members.values()
    start = min(each.offset * each.itemsize for each in layouts) // dtype.size * dtype.size
    values = sample_of(memory, span.live.part(start, max(each.nbytes for each in layouts) - start), dtype)
    return float(values[0]) if len(values) > 1 and (values == values[0]).all() else 0.0


def blanks_among(call: LiveCall, names: Container[str], memory: Memory) -> dict[str, float]:
    """Return the named spans that hold one value throughout, with that value. NaN counts as 0."""
    spans = [span for span in call.spans if span.name in names]
    tallies = memory.scan([Probe(Test.SQUARES, _dtype(span), span.live) for span in spans])
    blanks = {}
    for span, tally in zip(spans, tallies, strict=True):
        if not tally.value:
            blanks[span.name] = 0.0
        elif value := _constant(span, memory):
            blanks[span.name] = value
    return blanks


def blanks_of(call: LiveCall, access: Access, outputs: Sequence[Buffer], memory: Memory) -> Blanks:
    """Judge whether a check on this call could have shown a wrong config. `outputs` must hold their right values."""
    read = [span for span in call.spans if access.reads & span.members.keys()]
    floats = {span.name for span in read if _dtype(span).kind == "f"}
    inputs = {span.name for span in read if span.name in floats and access.writes.isdisjoint(span.members)}
    # If these spans are all zero, the check proves nothing.
    decisive = inputs or {span.name for span in read}
    # Smaller tensors of integers are taken for indices, and larger ones for data, as in a quantized product.
    largest = max((span.live.size for span in read if span.name in floats), default=0)
    data = floats | {span.name for span in read if span.live.size > largest}
    blanks = blanks_among(call, decisive | data, memory)
    zeros = {name for name, value in blanks.items() if not value}
    if access.is_guess and floats:  # with roles unknown, ignore integer tensors: nonzero indices prove nothing
        outputs = [buffer for buffer in outputs if buffer.spec.name in floats]
    written = [buffer.finite_squares() for buffer in outputs]
    says_nothing = not any(each.value if floats else each.count for each in written)
    largest_real = max((span.live.size for span in read if span.name in data - blanks.keys()), default=0)
    is_mostly_constant = any(blanks.get(span.name) and span.live.size > largest_real for span in read)
    if says_nothing or is_mostly_constant or (read and decisive <= zeros):
        return Blanks(True, blanks)
    watched = inputs or floats  # without a read-only input, the tensors that are updated hold the data
    return Blanks(False, {name: value for name, value in blanks.items() if name in watched})
