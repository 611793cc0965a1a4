"""Following the addresses that a call passes as integers, so that trials can run on copies of what they point to."""

import gc
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from truetune.capture.access import FOREIGN, Access, Loaded
from truetune.capture.call import LiveCall, Table, layout_of

_ADDRESSES = range(1 << 32, 1 << 48)  # a smaller number is a size or an index, and a larger one a hash or a seed
_LONGEST_TABLE, _MOST_TARGETS = 1 << 16, 512  # entries of one table; tensors that all of a call's tables point to


def is_wide(tensor: Any) -> bool:
    """Return whether a tensor's elements can hold addresses."""
    return isinstance(tensor, torch.Tensor) and tensor.dtype in (torch.int64, torch.uint64)


def _entries(tensor: Any) -> list[int]:
    fits = is_wide(tensor) and tensor.numel() <= _LONGEST_TABLE
    return tensor.detach().cpu().view(torch.int64).flatten().tolist() if fits else []


def _scalars(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if isinstance(value, tuple):
            yield from _scalars(value)
        elif type(value) is int:
            yield value


def passed_addresses(call: LiveCall) -> dict[int, list[int]]:
    """Return the numbers that look like addresses, by the pointer to their table. `FOREIGN` stands for the scalars."""
    numbers = {index: _entries(tensor) for index, (_, tensor) in enumerate(call.pointers[: call.passed])}
    numbers[FOREIGN] = list(_scalars(call.named().values()))
    addresses = {index: [number for number in each if number in _ADDRESSES] for index, each in numbers.items()}
    return {index: found for index, found in addresses.items() if found}


class _Tensors:
    """All tensors of one device that Python knows of, by address."""

    def __init__(self, device: Any) -> None:
        self._by_storage: dict[int, list[Any]] = {}
        for each in gc.get_objects():
            if type(each) in (torch.Tensor, torch.nn.Parameter) and each.device == device:
                try:
                    self._by_storage.setdefault(each.untyped_storage().data_ptr(), []).append(each)
                except RuntimeError:  # a sparse or a functional tensor has no plain memory
                    continue
        self._by_storage.pop(0, None)
        self._starts = sorted(self._by_storage)

    def at(self, address: int) -> Any | None:
        """Return the tensor that holds an address. A view with a type of its own counts before raw bytes."""

        def size(tensor: Any) -> int:
            return layout_of(tensor, 0).nbytes

        position = bisect_right(self._starts, address)
        near = (each for start in self._starts[max(0, position - 4) : position] for each in self._by_storage[start])
        holding = [each for each in near if 0 <= address - each.data_ptr() < size(each)]
        return max(holding, key=lambda each: (each.dtype != torch.uint8, size(each)), default=None)


def followed(call: LiveCall) -> LiveCall:
    """Return the call with every table whose addresses all lie in known tensors."""
    addresses = passed_addresses(call)
    if not addresses.keys() - {FOREIGN}:
        return call
    tensors = _Tensors(call.device)
    reached: dict[int, tuple[str, Any]] = {}  # by id: each tensor that a table points into, with a name for it
    targets: dict[int, set[int]] = {}  # by table: the ids of its tensors
    for index in addresses.keys() - {FOREIGN}:
        name, table = call.pointers[index]
        owners = [tensors.at(address) for address in addresses[index]]
        if table.is_contiguous() and table.device == call.device and all(each is not None for each in owners):
            for owner in owners:
                reached.setdefault(id(owner), (f"{name}'s tensor {len(reached)}", owner))
            targets[index] = {id(owner) for owner in owners}
    if not 0 < len(reached) <= _MOST_TARGETS:
        return call
    wider = call.reaching(list(reached.values()))
    numbers = {key: number for number, key in enumerate(reached, call.passed)}  # of the new pointers
    spans = sorted(wider.spans, key=lambda span: span.live.address)

    def entry(number: int) -> tuple[str | None, int]:
        span = spans[bisect_right(spans, number, key=lambda span: span.live.address) - 1]
        return (span.name, number - span.live.address) if number in _ADDRESSES else (None, number)

    wider.tables = {}
    for index, owned in targets.items():
        table = call.pointers[index][1]
        entries = [entry(number) for number in _entries(table)]
        wider.tables[index] = Table(table.dtype, tuple(table.shape), entries, frozenset(numbers[key] for key in owned))
    return wider


def reachable(call: LiveCall) -> list[Any]:
    """Return every known tensor that a number in the call points into, also by way of further tables."""
    pending = [address for each in passed_addresses(call).values() for address in each]
    if not pending:
        return []
    tensors, found = _Tensors(call.device), dict[int, Any]()
    while pending:
        owner = tensors.at(pending.pop())
        if owner is not None and id(owner) not in found:
            found[id(owner)] = owner
            pending += [number for number in _entries(owner) if number in _ADDRESSES]
    return list(found.values())


def through_tables(access: Access, call: LiveCall) -> Access:
    """Add the reads and writes of the tensors behind tables. `FOREIGN` then means only memory that was not found."""
    if not (access.loaded or access.hides_code):
        return access
    holders, loaded = passed_addresses(call).keys(), set(access.loaded)
    if access.hides_code and holders:
        loaded.add(Loaded(frozenset(holders), True, True))
    reads, writes = set(access.reads - {FOREIGN}), set(access.writes - {FOREIGN})
    known = call.tables.keys()
    rewritten = frozenset() if access.is_guess else access.writes  # a table that the kernel writes may point anywhere
    for tables, read, written in loaded:
        targets = {target for index in tables & known for target in call.tables[index].targets}
        if not targets or (tables & holders) - known or tables & known & rewritten:
            targets.add(FOREIGN)
        if read:
            reads |= targets
        if written:
            writes |= targets
    tiled = access.tiled | {index for index in writes if index >= call.passed}
    return replace(access, reads=frozenset(reads), writes=frozenset(writes), tiled=tiled)
