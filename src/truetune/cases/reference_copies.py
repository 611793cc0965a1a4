"""The arrays that a reference is called with. It may work in place, so it gets copies wherever those fit."""

import copy
from collections.abc import Mapping
from typing import Any

from truetune.cases.storage import as_parts, located
from truetune.core.arguments import Case
from truetune.core.errors import InputError
from truetune.core.memory import LARGE, Parts, Region
from truetune.verify.chunks import chunk_digests

_SPARE_SHARE = 0.5  # of the GPU's free memory, that the copies may take


class ReferenceCopies:
    """Gives a copy of each array by name. `case` must have its storages, and `values` are the user's arrays."""

    def __init__(self, case: Case, values: Mapping[str, Any]) -> None:
        self._values = values
        self._uncopied: dict[str, tuple[Region, Region]] = {}  # by the name in `Case.held`: memory and digests
        taken = 0
        for array in sorted(case.held, key=lambda each: each.layout.nbytes):
            if isinstance(array.data, Region) and array.data.size >= LARGE:
                memory, region = located(array.data)
                taken += region.size
                if taken > _SPARE_SHARE * memory.room():
                    self._uncopied[array.name] = region, chunk_digests(memory, region)
        self._held_as = {each.name: each.within[0] if each.within else each.name for each in case.arrays}

    def is_copied(self, name: str) -> bool:
        return self._held_as.get(name) not in self._uncopied

    def __getitem__(self, name: str) -> Any:
        array = self._values[name]
        if not self.is_copied(name):
            return array
        if getattr(array, "requires_grad", False) and not array.is_leaf:  # a backward must not reach the user's graph
            return array.detach().clone().requires_grad_()
        try:
            return copy.deepcopy(array)
        except (TypeError, ValueError, RuntimeError):
            return array.clone() if hasattr(array, "clone") else array

    def overwritten(self) -> dict[str, Parts]:
        """Return what the reference wrote to memory that was not copied, under the name of each array there."""
        found: dict[str, Parts] = {}
        for held, (region, digests) in self._uncopied.items():
            if (parts := as_parts(region, digests)) is None:
                raise InputError(
                    f"reference changes much of {held} in place, and the GPU has no room for a copy of it. Shrink it."
                )
            if len(parts.chunks):
                found |= {name: parts for name, each in self._held_as.items() if each == held}
        return found
