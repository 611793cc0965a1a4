"""A worker's cases, from their recipes until they are opened."""

import gc
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from truetune.cases.outline import is_worth_keeping, outline_of
from truetune.cases.recipe import Kept, Made, Maker, Recipe
from truetune.cases.storage import bytes_digest, located
from truetune.core.arguments import Case
from truetune.core.memory import LARGE, Region
from truetune.workers.packed import Packed


class Report(NamedTuple):
    outline: Packed  # it may hold objects of the user's classes
    kept: Kept | None
    repeats: bool | None  # whether the recipe gives the same inputs each time, if that was tried


class Shelf:
    """Holds each case that was made for its outline until it is opened, so that it need not be made twice."""

    def __init__(self, maker: Maker | None, host_bytes: int) -> None:
        self.maker, self._host_bytes = maker, host_bytes
        self._waiting: dict[str, Made] = {}
        self._latest: Made | None = None  # the next case may share arrays with it

    def report(self, name: str, recipe: Recipe, room: int, repeats: bool | None) -> Report:
        """Make a case and return its outline, with its data if the tuner is to keep that.

        The tuner keeps a case that is worth keeping and takes at most `room` bytes. It must keep every case of a job
        whose recipes do not give the same inputs again. If `repeats` is None, the case is made twice to find that out.
        """
        made = self._make(recipe)
        outline = outline_of(made)
        is_kept = repeats is False or (is_worth_keeping(made.case) and made.case.nbytes <= room)
        if not is_kept and repeats is None:
            del made
            self._latest = None
            made = self._make(recipe)
            first, outline = outline, outline_of(made)
            repeats = outline.keys.inputs == first.keys.inputs
            is_kept = not repeats
        if not is_kept:
            self._waiting[name] = made
        return Report(Packed(outline, []), Kept.of(made, packs=True) if is_kept else None, repeats)

    def take(self, name: str, recipe: Recipe) -> Made:
        if recipe.kept and not recipe.changes:
            made = recipe.kept.made()
        else:
            made = self._waiting.pop(name) if name in self._waiting else self._make(recipe)
        return made._replace(case=made.case.changed(lambda each: replace(each, written=recipe.written.get(each.name))))

    def refilled(self, cases: Mapping[str, Made]) -> list[str]:
        """Return the cases with a large array that `arguments` has filled again in making the latest case."""
        latest = list(_in_place(self._latest.case).values()) if self._latest else []
        if not latest:
            return []

        def is_refilled(region: Region, first_digest: str) -> bool:
            is_reused = any(_overlap(region, each) and region is not each for each in latest)
            return is_reused and bytes_digest(region) != first_digest

        return [
            name
            for name, made in cases.items()
            if any(is_refilled(region, made.digests[array][0]) for array, region in _in_place(made.case).items())
        ]

    def clear(self) -> None:
        self._waiting.clear()
        self._latest = None

    def forget(self, made: Made) -> None:
        """Hold on to no array of a case that has been closed."""
        if self._latest and self._latest.digests is made.digests:
            self._latest = None

    def _make(self, recipe: Recipe) -> Made:
        assert self.maker
        if self._is_full():
            self.clear()
            gc.collect()
        made = self.maker.make(recipe)
        earlier, self._latest = self._latest, made
        for name in self.refilled(self._waiting):
            del self._waiting[name]
        if earlier and not self.refilled({"": earlier}):
            self._latest = made.sharing(earlier)
        return self._latest

    def _is_full(self) -> bool:
        held = [*self._waiting.values(), *filter(None, [self._latest])]
        distinct = {id(data): data for made in held for data in made.case.data.values()}
        on_gpu = [each for each in distinct.values() if isinstance(each, Region)]
        if on_gpu and sum(each.size for each in on_gpu) > located(on_gpu[0])[0].room() / 4:
            return True
        return sum(each.size for each in distinct.values() if not isinstance(each, Region)) > self._host_bytes / 4


def _in_place(case: Case) -> dict[str, Region]:
    """Return a case's large arrays on a GPU, which are used where the user made them."""
    return {name: data for name, data in case.data.items() if isinstance(data, Region) and data.size >= LARGE}


def _overlap(one: Region, other: Region) -> bool:
    return one.address < other.address + other.size and other.address < one.address + one.size
