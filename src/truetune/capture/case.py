"""A live call as a case: a storage for each span, a view for each tensor, and the scalars."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from truetune.capture.access import Access
from truetune.capture.call import LiveCall, Span, Table, map_pointers, view
from truetune.cases.trees import Leaf, Tree
from truetune.core.arguments import Array, Case, Origin, Role, Scalar, Tolerance
from truetune.core.dtypes import PACKED, dtype_named
from truetune.core.memory import Memory, Region
from truetune.core.workload import Workload
from truetune.verify.tolerance import ranges, tolerances


class Stated(NamedTuple):
    """What the user says of a call's tensors, by argument. The settings are those of the decorator."""

    zeroed: Container[str] = ()
    scratch: Container[str] = ()
    tolerance: Any = None
    ranges: Any = None


def case_of(call: LiveCall, access: Access, stated: Stated, memory: Memory, filled: Container[str] = ()) -> Case:
    """Return a case whose first values are the call's own memory. Only a span with a zeroed tensor is copied.

    `filled` names the spans that a grid function or a hook writes, which may then differ between configs.
    """
    names = [name for name, _ in call.pointers]
    given = tolerances(stated.tolerance, {names[i]: each.dtype for s in call.spans for i, each in s.members.items()})
    given_ranges, view_names = ranges(stated.ranges, call.names), _view_names(call)
    origin = Origin("torch", on_gpu=call.device.type != "cpu")
    storages, views, own_tolerances, own_ranges = list[Array](), dict[int, Array](), {}, {}
    for span in call.spans:
        main = next((index for index in span.members if index in access.writes), next(iter(span.members)))
        role, layout = _role(span, names, access, stated, span.name in filled), span.members[main]
        zeroed = [index for index in span.members if names[index] in stated.zeroed]
        storage = Array(
            span.name,
            role,
            layout,
            _zeroed(span, zeroed, memory) if zeroed else span.live,
            origin=origin,
            partial=True,
            slots=access.tiled.isdisjoint(span.members),
            shown=names[main],
            misalignment=span.live.address % 256,
            borrowed=True,
        )
        storages.append(storage)
        for index, own in span.members.items():
            views[index] = Array(view_names[index], role, own, None, origin=origin, within=(span.name, 0))
            if names[index] in given_ranges:
                own_ranges[view_names[index]] = given_ranges[names[index]]
        if tolerance := given.get(names[main]) or tolerance_of(layout.dtype, access.quantizes):
            own_tolerances[span.name] = tolerance
    arguments: tuple[Array | Scalar, ...] = (*views.values(), *_other_arguments(call, views))
    return Case(Workload(), arguments, own_tolerances, ranges=own_ranges, storages=tuple(storages))


def values_of(case: Case, regions: Mapping[str, Region]) -> dict[str, Any]:
    """Return a kernel's arguments for any case, by name. `regions` has each array and storage, in torch's memory."""
    tensors = {each.name: view(regions[each.name], each.layout) for each in case.arrays}
    values = dict(tensors)

    def filled(pointer: Any) -> Any:
        if isinstance(pointer, Table):
            return pointer.on(regions)
        return tensors[pointer.name] if isinstance(pointer, Leaf) else pointer

    for each in case.arguments:
        if isinstance(each, Scalar) and isinstance(tree := each.value, Tree):
            for leaf in tree.leaves:
                values.pop(leaf.name, None)
            values[each.name] = map_pointers(tree.skeleton, filled, (Leaf, Table))
        elif isinstance(each, Scalar):
            values[each.name] = each.value.item() if hasattr(each.value, "item") else each.value
    return values


def with_views(case: Case, held: Mapping[str, Region]) -> dict[str, Region]:
    """Return the regions of all a case's arrays, given those of the ones that it holds."""
    views = {each.name: (each.within, each.layout.nbytes) for each in case.arrays if each.within}
    return {**held, **{name: held[storage].part(start, size) for name, ((storage, start), size) in views.items()}}


def _view_names(call: LiveCall) -> list[str]:
    """Return a name for each pointer: its argument's name, with a number if it is inside a tuple or the like."""
    named, counts, found = call.named(), Counter[str](), []
    for index, (name, _) in enumerate(call.pointers):
        is_bare = isinstance(named.get(name), torch.Tensor) and index not in call.tables
        found.append(name if is_bare else f"{name}[{counts[name]}]")
        counts[name] += 1
    return found


def _other_arguments(call: LiveCall, views: Mapping[int, Array]) -> Iterator[Scalar]:
    """Yield each argument that is not just a view. All but plain numbers go in a `Tree`, which converts nothing."""
    numbers, leaves = iter(range(call.passed)), dict[str, list[Leaf]]()

    def stand_in(name: str, tensor: Any) -> Any:
        index = next(numbers)
        if index not in views:  # it is empty, or has no copy
            return tensor
        table = call.tables.get(index)
        own = [Leaf(views[each].name) for each in (index, *(table.targets if table else ()))]
        leaves.setdefault(name, []).extend(own)
        return table or own[0]

    for name, value in call.named(call.mapped(stand_in)).items():
        if type(value) in (int, float, bool):
            yield Scalar(name, value)
        elif not isinstance(value, Leaf):
            yield Scalar(name, Tree(value, tuple(leaves.get(name, ()))))


def _role(span: Span, names: Sequence[str], access: Access, stated: Stated, is_filled: bool) -> Role:
    written = [names[index] for index in span.members if index in access.writes]
    if not (written or is_filled):
        return Role.IN
    if all(name in stated.scratch for name in written):
        return Role.SCRATCH
    is_read = any(index in access.reads or names[index] in stated.zeroed for index in span.members)
    return Role.IN_OUT if is_read or is_filled else Role.OUT


def tolerance_of(name: str, quantizes: bool) -> Tolerance | None:
    """Return None for floats, which get their type's default. Bytes that are rounded floats may differ by one."""
    dtype = dtype_named(name)
    if dtype.kind == "f" or name in PACKED:
        return None
    return Tolerance(0.0, 1.0 if quantizes and dtype.size == 1 and dtype.kind != "b" else 0.0)


def _zeroed(span: Span, members: list[int], memory: Memory) -> Region:
    region = memory.allocate(span.live.size)
    memory.copy(region, span.live)
    for index in members:
        view(region, span.members[index]).zero_()
    return region
