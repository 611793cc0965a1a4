"""What makes a check too weak to trust: a comparison that accepts garbage, or an answer that is all one value."""

from truetune.core.arguments import GRADIENT
from truetune.core.dtypes import dtype_named
from truetune.core.errors import InputError
from truetune.core.memory import Limit, Probe, Test
from truetune.core.notices import Notice
from truetune.verify import findings
from truetune.verify.buffer import Buffer
from truetune.verify.comparison import Comparison

_FIRST_LOOK = 64  # elements. Most outputs vary among so few, and need no scan of the whole


def blind_spot(buffer: Buffer, comparison: Comparison) -> Notice | None:
    """Say how an output can be corrupted and still pass, if it can."""
    memory, right = buffer.memory, buffer.expected[0]
    copy = memory.allocate(buffer.size)
    half = buffer.size // buffer.layout.itemsize // 2 * buffer.layout.itemsize
    garbage = 1 if buffer.dtype.kind == "b" else 0x5A
    corruptions = {"all its values zero": (0, 0), "garbage in its second half": (half, garbage)}
    for corruption, (start, byte) in corruptions.items():
        memory.copy(copy, right)
        memory.fill(copy.part(start, buffer.size - start), byte)
        (changed,) = memory.scan([buffer.error_probe(copy, right)._replace(limit=Limit())])
        try:
            if changed.count and not comparison.first_difference([(buffer, copy, right)]):
                return findings.blind(buffer.name, comparison.is_users, corruption)
        except InputError:  # a comparison that raises for garbage does not accept it
            continue
    return None


def is_constant(buffer: Buffer) -> bool:
    """Return whether an output has several elements, and each right one equals the one before it."""
    right, step = buffer.expected[0], buffer.layout.itemsize
    if right.size <= step or buffer.spec.partial or buffer.pool or buffer.name.startswith(GRADIENT):
        return False
    for size in (min(right.size - step, _FIRST_LOOK * step), right.size - step):
        probe = Probe(Test.CHANGED, dtype_named("uint8"), right.part(step, size), right.part(0, size))
        if buffer.memory.scan([probe])[0].count:
            return False
    return True
