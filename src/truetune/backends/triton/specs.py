"""How each tensor of a call is checked, given what the kernel does with it."""

from collections.abc import Container
from dataclasses import replace

from truetune.backends.triton.request import Request
from truetune.capture.access import Access
from truetune.capture.call import Span, view
from truetune.core.arguments import Role, Tolerance
from truetune.core.dtypes import PACKED, dtype_named
from truetune.core.memory import Memory, Region
from truetune.verify.buffer import Spec
from truetune.verify.tolerance import ranges, tolerances


def specs_for(request: Request, access: Access, memory: Memory, filled: Container[str]) -> list[Spec]:
    """`filled` names the spans that a grid function or a hook writes, which may then differ between configs."""
    names = [name for name, _ in request.call.pointers]
    types = {names[i]: layout.dtype for span in request.call.spans for i, layout in span.members.items()}
    given = tolerances(request.checks.tolerance, types)
    stated = ranges(request.checks.ranges, request.call.names)
    specs = []
    for span in request.call.spans:
        zeroed = [index for index in span.members if names[index] in request.zeroed]
        written = [index for index in span.members if index in access.writes]
        main = (written or list(span.members))[0]
        role = Role.IN if not written else Role.IN_OUT if zeroed or access.reads & span.members.keys() else Role.OUT
        if written and span.name in filled:
            role = Role.IN_OUT
        if (written or span.name in filled) and all(names[index] in request.checks.scratch for index in written):
            role = Role.SCRATCH
        layout = span.members[main]
        tolerance = given.get(names[main]) or _tolerance(layout.dtype, access)
        initial = _zeroed(span, zeroed, memory) if zeroed else span.live
        slots = access.tiled.isdisjoint(span.members)
        shift = span.live.address % 256
        mixed = len({each.dtype for each in span.members.values()}) > 1
        spec = Spec(span.name, role, layout, initial, None, tolerance, True, shift, names[main], slots, mixed)
        specs.append(replace(spec, range=next((stated[names[i]] for i in span.members if names[i] in stated), None)))
    return specs


def _tolerance(name: str, access: Access) -> Tolerance | None:
    dtype = dtype_named(name)
    if dtype.kind == "f" or name in PACKED:
        return None
    return Tolerance(0.0, 1.0 if access.quantizes and dtype.size == 1 and dtype.kind != "b" else 0.0)


def _zeroed(span: Span, members: list[int], memory: Memory) -> Region:
    region = memory.allocate(span.live.size)
    memory.copy(region, span.live)
    for index in members:
        view(region, span.members[index]).zero_()
    return region
