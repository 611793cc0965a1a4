"""A few values from all over an array."""

import math
from typing import Any

from numpy.typing import NDArray

from truetune.core.dtypes import DType
from truetune.core.memory import Change, Memory, Region
from truetune.verify.values import decode

SAMPLE = 4096  # elements


def scattering_step(count: int) -> int:
    """Return a step that visits each of `count` elements once, and far from the one before."""
    step = int(0.618 * count) or 1  # the golden ratio spreads any first few steps evenly
    while math.gcd(step, count) > 1:
        step += 1
    return step


def sample_of(memory: Memory, region: Region, dtype: DType) -> NDArray[Any]:
    """Return some thousand values from all over an array: the same places for arrays of one length."""
    count = region.size // dtype.size
    if count <= SAMPLE:
        return decode(memory.download(region), dtype)
    sample = memory.allocate(SAMPLE * dtype.size)
    memory.rewrite(sample, region, dtype, Change(scattering_step(count)))
    return decode(memory.download(sample), dtype)
