"""Whether a call's values can show a wrong config. On zeros, NaN or empty tensors, most agree."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from truetune.backends.triton.access import Access
from truetune.backends.triton.call import Call, Span
from truetune.core.dtypes import DType, dtype_named
from truetune.core.memory import Memory, Probe, Test
from truetune.verify.buffer import Buffer

PROVES_NOTHING = "The call's inputs or outputs were empty, zero or NaN, so the pick is not verified."


class Evidence(NamedTuple):
    is_void: bool = False  # the check proved nothing
    blanks: frozenset[str] = frozenset()  # the spans that were read, and held only zeros and NaN


def _dtype(span: Span) -> DType:
    return dtype_named(next(iter(span.members.values())).dtype)


def blank_among(call: Call, names: Container[str], memory: Memory) -> frozenset[str]:
    spans = [span for span in call.spans if span.name in names]
    tallies = memory.scan([Probe(Test.SQUARES, _dtype(span), span.live) for span in spans])
    return frozenset(span.name for span, tally in zip(spans, tallies, strict=True) if not tally.value)


def evidence_of(call: Call, access: Access, outputs: Sequence[Buffer], memory: Memory) -> Evidence:
    """`outputs` must hold their right values."""
    read = [span for span in call.spans if access.reads & span.members.keys()]
    floats = {span.name for span in read if _dtype(span).kind == "f"}
    inputs = {span.name for span in read if span.name in floats and access.writes.isdisjoint(span.members)}
    decisive = inputs or {span.name for span in read}
    blanks = blank_among(call, decisive, memory)
    if access.is_guess and floats:  # then inputs count as outputs, and indices would pass for results
        outputs = [buffer for buffer in outputs if buffer.spec.name in floats]
    written = [buffer.finite_squares() for buffer in outputs]
    says_nothing = not any(each.value if floats else each.count for each in written)
    if says_nothing or (decisive and blanks == decisive):
        return Evidence(True, blanks)
    return Evidence(False, blanks & (inputs or floats))  # with no other input, those that are updated hold the data
