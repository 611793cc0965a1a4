"""Recognising floats that were quantized to int8, of which a right kernel may round a few the other way."""

from collections.abc import Sequence

import numpy as np

from truetune.core.memory import Limit, Probe
from truetune.verify.buffer import Buffer
from truetune.verify.samples import sample_of

# Multiplying by a scale's reciprocal tips the quotients that end in exactly one half. Of inputs in bfloat16, about one
# in a thousand gives such a quotient. Rounding in the wrong direction would change half of them.
_MOST_ROUNDED_OTHERWISE = 0.002
_FEWEST_LEVELS = 64  # an output with fewer distinct values may hold flags or counts


def are_rounded_otherwise(buffer: Buffer, probe: Probe, count: int, buffers: Sequence[Buffer]) -> bool:
    """Return whether the `count` elements that a probe found are a few quantized floats, each off by one."""
    if buffer.dtype.name != "int8" or buffer.spec.tolerance or count > _MOST_ROUNDED_OTHERWISE * buffer.size:
        return False
    if not any(each.role.is_input and each.dtype.kind == "f" for each in buffers):
        return False
    levels = np.unique(sample_of(buffer.memory, buffer.expected[0], buffer.dtype))
    if len(levels) < _FEWEST_LEVELS or not levels[0] < 0 < levels[-1]:
        return False
    return not buffer.memory.scan([probe._replace(limit=Limit(atol=1.0))])[0].count
