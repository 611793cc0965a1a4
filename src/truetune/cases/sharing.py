"""Arrays that share memory in the user's call, and so must share it in every launch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from truetune.cases.arrays import is_array, library_of
from truetune.cases.conversion import with_misalignment
from truetune.cases.storage import filled, gpu_holding, put_elements
from truetune.core.arguments import Array, Case, InOut, Marked, Role
from truetune.core.memory import LARGE, Bytes, Parts, Region


class Address(NamedTuple):
    memory: Hashable  # addresses in different memories are unrelated
    address: int
    array: Any = None  # the user's, which keeps the memory alive


def places_of(given: Mapping[str, Any]) -> dict[str, Address]:
    """Return where each input lies. An array in any marker but `InOut` gets its own memory, and is left out."""
    inputs = {name: value.array if isinstance(value, InOut) else value for name, value in given.items()}
    places = {
        name: _address_of(value) for name, value in inputs.items() if not isinstance(value, Marked) and is_array(value)
    }
    return {name: place for name, place in places.items() if place}


def _address_of(array: Any) -> Address | None:
    """Return None for an array whose values are not the plain bytes in its memory, and for an immutable one."""
    library = library_of(array)
    if library == "numpy" and array.dtype.isnative:
        return Address("cpu", array.__array_interface__["data"][0])
    if library == "torch" and not (array.is_conj() or array.is_neg()):
        return Address(str(array.device), array.data_ptr(), array)
    if library == "cupy":
        return Address(f"cuda:{array.device.id}", array.data.ptr, array)
    return None


def with_storages(case: Case, places: Mapping[str, Address]) -> Case:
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
    shared = [sorted(each, key=placed.index) for each in groups if len(each) > 1]  # each in the arguments' order
    for group in shared:
        storage, starts = _storage(group, [places[each.name] for each in group])
        storages.append(storage)
        for array, start in zip(group, starts, strict=True):
            views[array.name] = replace(array, data=None, expected=None, misalignment=0, within=(storage.name, start))
    arguments = tuple(views.get(each.name, each) for each in case.arguments)
    return replace(case, arguments=arguments, storages=tuple(sorted(storages, key=lambda each: each.name)))


def _storage(group: Sequence[Array], places: Sequence[Address]) -> tuple[Array, list[int]]:
    """Return the storage and each array's start in it. The first array that is written gives it its name and type."""
    addresses = [each.address for each in places]
    written = [each for each in group if each.role.is_output]
    main = (written or group)[0]
    size, own = main.layout.itemsize, addresses[group.index(main)]
    low = min(addresses) - (min(addresses) - own) % size  # a whole number of elements before the main array
    starts = [address - low for address in addresses]
    count = -(-max(start + each.layout.nbytes for each, start in zip(group, starts, strict=True)) // size)
    layout = replace(main.layout, offset=(own - low) // size)
    if len(written) > 1 or layout.nbytes != count * size:
        layout = replace(main.layout, shape=(count,), strides=(1,))
    gpus = {gpu_holding(each.data) for each in group if each.data is not None}
    gpu = gpus.pop() if len(gpus) == 1 else None
    members = list(zip(group, starts, strict=True))
    if gpu is not None and count * size >= LARGE:
        data: Bytes = Region(low, count * size, places)
    else:
        data = filled(count * size, 0, gpu)
        for array, start in members:
            assert array.data is not None
            put_elements(data, start, array.layout, array.data)
    expected = None
    if any(each.expected is not None for each in group) and all(each.expected is not None for each in written):
        expected = filled(count * size, data, gpu)
        for array, start in members:
            if array.expected is not None and (array.role.is_output or not written):
                assert not isinstance(array.expected, Parts)
                put_elements(expected, start, array.layout, array.expected)
    role = Role.IN_OUT if written else Role.IN
    return with_misalignment(Array(main.name, role, layout, data, expected, main.origin)), starts
