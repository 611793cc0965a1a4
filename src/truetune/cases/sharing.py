"""Arrays that share memory in the user's call, and so must share it in every launch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truetune.cases.arrays import is_array, library_of
from truetune.core.arguments import Array, Case, InOut, Layout, Marked, Role


class Place(NamedTuple):
    memory: Hashable  # addresses in different memories are unrelated
    address: int


def places_of(given: Mapping[str, Any]) -> dict[str, Place]:
    """Return where each input lies. A marker other than `InOut` asks for memory of its own, like the array in it."""
    inputs = {name: value.array if isinstance(value, InOut) else value for name, value in given.items()}
    places = {
        name: _place(value) for name, value in inputs.items() if not isinstance(value, Marked) and is_array(value)
    }
    return {name: place for name, place in places.items() if place}


def _place(array: Any) -> Place | None:
    """An array whose values are not those in its memory has no place, nor has one that cannot be written."""
    library = library_of(array)
    if library == "numpy" and array.dtype.isnative:
        return Place("cpu", array.__array_interface__["data"][0])
    if library == "torch" and not (array.is_conj() or array.is_neg()):
        return Place(str(array.device), array.data_ptr())
    if library == "cupy":
        return Place(f"cuda:{array.device.id}", array.data.ptr)
    return None


def with_storages(case: Case, places: Mapping[str, Place]) -> Case:
    """Return a case in which each set of arrays that overlap has become views of one storage."""
    placed = [each for each in case.arrays if each.name in places and each.layout.nbytes]
    groups: list[list[Array]] = []
    memory, end = None, 0
    for array in sorted(placed, key=lambda each: (str(places[each.name].memory), places[each.name].address)):
        place = places[array.name]
        if place.memory != memory or place.address >= end:
            groups.append([])
            memory, end = place.memory, 0
        groups[-1].append(array)
        end = max(end, place.address + array.layout.nbytes)
    storages, views = [], dict[str, Array]()
    for group in (sorted(each, key=placed.index) for each in groups if len(each) > 1):
        storage, starts = _storage(group, [places[each.name].address for each in group])
        storages.append(storage)
        for array, start in zip(group, starts, strict=True):
            views[array.name] = replace(array, data=None, expected=None, within=(storage.name, start))
    arguments = tuple(views.get(each.name, each) for each in case.arguments)
    return replace(case, arguments=arguments, storages=tuple(sorted(storages, key=lambda each: each.name)))


def _storage(group: Sequence[Array], addresses: Sequence[int]) -> tuple[Array, list[int]]:
    """Return the storage and each array's start in it. The first array that is written gives it its name and type."""
    written = [each for each in group if each.role.is_output]
    main = (written or group)[0]
    size, own = main.layout.itemsize, addresses[group.index(main)]
    low = min(addresses) - (min(addresses) - own) % size
    starts = [address - low for address in addresses]
    count = -(-max(start + each.layout.nbytes for each, start in zip(group, starts, strict=True)) // size)
    layout = replace(main.layout, offset=(own - low) // size)
    if len(written) > 1 or layout.nbytes != count * size:
        layout = replace(main.layout, shape=(count,), strides=(1,))
    data = np.zeros(count * size, np.uint8)
    for array, start in zip(group, starts, strict=True):
        _elements(data, array.layout, start)[...] = _elements(array.data, array.layout)
    right = [(each, start) for each, start in zip(group, starts, strict=True) if each.expected is not None]
    expected = data.copy() if right and all(each.expected is not None for each in written) else None
    for array, start in right if expected is not None else ():
        if array.role.is_output or not written:
            _elements(expected, array.layout, start)[...] = _elements(array.expected, array.layout)
    return Array(main.name, Role.IN_OUT if written else Role.IN, layout, data, expected, main.origin), starts


def _elements(data: Any, layout: Layout, start: int = 0) -> NDArray[Any]:
    strides = [stride * layout.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, f"V{layout.itemsize}", data, start, strides)
