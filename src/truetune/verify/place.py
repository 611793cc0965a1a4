"""Where a kernel finds an array."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from truetune.core.memory import Memory, Region
from truetune.verify.spec import Spec

GUARD = 65536  # bytes of poison on each side of an array


@dataclass(eq=False)
class Place:
    region: Region
    guards: tuple[Region, ...] = ()  # before and after it. An array that is used where it lies has none
    keeps_alive: Any = None


def guarded_place(memory: Memory, spec: Spec, shift: int) -> Place:
    """Return new memory between guard zones, starting `shift` bytes further in than it must."""
    lead = GUARD + shift - shift % spec.alignment + spec.misalignment
    whole = memory.allocate(lead + spec.size + GUARD)
    return Place(whole.part(lead, spec.size), (whole.part(0, lead), whole.part(lead + spec.size, GUARD)))


_uploaded: WeakValueDictionary[tuple[int, int], Place] = WeakValueDictionary()


def uploaded(memory: Memory, spec: Spec, shift: int) -> Place:
    """Return a copy of first values that are on the host. Cases that are given the very same array share one."""
    key = id(spec.initial), id(memory)
    if (place := _uploaded.get(key)) is None:
        place = _uploaded[key] = guarded_place(memory, spec, shift)
        place.keeps_alive = spec.initial, memory  # so that no other objects get their ids
        memory.upload(place.region, place.keeps_alive[0])
    return place
