"""A job's cases as the tuner knows them: recipes, shapes and keys."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from truetune.cases.inputs import Inputs
from truetune.cases.job import Job, KernelReference
from truetune.cases.outline import Outline, outline_of
from truetune.cases.recipe import Kept, Maker, Recipe
from truetune.cases.shelf import Report
from truetune.core.arguments import Case
from truetune.core.errors import InputError
from truetune.core.faults import stop_if_raised
from truetune.core.memory import CHUNK, Change
from truetune.core.patching import replaced
from truetune.core.workload import Workload
from truetune.devices.host.cpu import usable_bytes
from truetune.keys.digest import digest
from truetune.verify.chunks import NO_CHUNKS, Chunks, size_of

AskWorker = Callable[[str, Recipe, int, bool | None], Report]  # has a worker run `Shelf.report`

_FURTHER_SEEDS = 2  # cases of each workload beside the timed one, where `arguments` takes a seed
_MOST_AHEAD = 8  # workloads whose further cases are made in advance. Validation may not reach the later ones
_MOST_FROM_WORKERS = 256 << 20  # bytes of cases that are kept only to save time
_SMALL = 4 << 20  # bytes. A further case is seldom opened twice, so a larger one is not worth sending
_MOST_GROWTHS = 3  # times that a case's written chunks may grow. After that, all chunks count as written


def host_budget() -> int:
    """Return how many bytes of cases one process may hold."""
    return usable_bytes() // 4


class Cases:
    """A job's cases by name. A workload's timed case has the workload's label, and further cases have longer names.

    With `ask_worker`, cases are made in a worker. Without it, they are made here, and kept as far as memory allows.
    """

    def __init__(self, job: Job, ask_worker: AskWorker | None = None) -> None:
        self._job, self._inputs, self.ask_worker = job, Inputs.of(job), ask_worker
        self._room = min(host_budget(), _MOST_FROM_WORKERS) if ask_worker else host_budget()
        self._most_kept = self._room  # of one case
        self._repeats: bool | None = None  # whether a recipe gives the same inputs each time
        self._recipes = {each.label: Recipe(each) for each in (*job.workloads, *job.check_on)}
        self._outlines: dict[str, Outline] = {}
        self._latest: Kept | None = None  # the next case may share arrays with it
        self._growths: Counter[str] = Counter()
        labels = [each.label for each in (*job.workloads, *job.check_on)]
        compare = digest(job.compare)
        self.keys = {label: digest(self._key(self._outline(label)), compare) for label in labels}
        self._most_kept = _SMALL
        self.shapes = [self[label] for label in labels]
        # Whether the reference gives every output.
        self.are_referenced = job.reference is not None and all(self._outline(each).is_referenced for each in labels)

    def copy(self) -> "Cases":
        """Return a copy. What is later made or learnt through it does not reach the original."""
        other = copy.copy(self)
        other._recipes, other._outlines = dict(self._recipes), dict(self._outlines)
        other._growths = Counter(self._growths)
        return other

    def make_ahead(self) -> None:
        """Make the cases of further seeds now, while they can be kept, so that no `copy` needs to make them."""
        with replaced(self, "_most_kept", self._room), suppress(InputError):  # a check meets the same error
            for workload in self._job.workloads[:_MOST_AHEAD]:
                for name in self.seeded(workload.label):
                    if self.are_all_kept:
                        self._outline(name)

    def __getitem__(self, name: str) -> Case:
        """Return a case without its data."""
        return self._outline(name).shape

    @property
    def are_all_kept(self) -> bool:
        return all(self._recipes[name].kept for name in self._outlines)

    def recipe(self, name: str) -> Recipe:
        """Return what a worker needs to open a case."""
        self._outline(name)
        recipe = self._recipes[name]
        if self.ask_worker or (recipe.kept and not recipe.changes):
            return recipe
        return Recipe(recipe.workload, kept=self._make_here(name)[1], written=recipe.written)

    def made_here(self, name: str) -> Case:
        """Return a case with its data on the host."""
        return Maker(self._inputs).make(self._recipes[name]).case

    def _outline(self, name: str) -> Outline:
        if name not in self._outlines:
            self._outlines[name] = self._ask(name) if self.ask_worker else self._make_here(name)[0]
        return self._outlines[name]

    def _ask(self, name: str) -> Outline:
        assert self.ask_worker
        report = self.ask_worker(name, self._recipes[name], min(self._room, self._most_kept), self._repeats)
        outline: Outline = report.outline.value
        self._repeats = report.repeats
        if report.kept:
            self._room -= outline.shape.nbytes
            self._keep(name, self._sharing(report.kept))
        return outline

    def _make_here(self, name: str) -> tuple[Outline, Kept]:
        made = Maker(self._inputs).make(self._recipes[name])
        own = Kept.of(made, packs=False)
        kept = self._sharing(own)
        size = made.case.nbytes - sum(size_of(data) for key, data in kept.data.items() if data is not own.data[key])
        if size <= self._room:
            self._room -= size
            self._keep(name, kept)
        return outline_of(made), kept

    def _sharing(self, kept: Kept) -> Kept:
        """Return a case that reuses the latest case's arrays wherever they are equal, as a layer's weights may be."""
        if not (latest := self._latest):
            return kept
        same = (name for name in kept.data if name in latest.data and kept.digests[name][0] == latest.digests[name][0])
        return kept.with_data({name: latest.data[name] for name in same})

    def _keep(self, name: str, kept: Kept) -> None:
        self._recipes[name], self._latest = replace(self._recipes[name], changes={}, kept=kept), kept

    def _key(self, outline: Outline) -> str:
        if isinstance(reference := self._job.reference, KernelReference):
            return digest(outline.keys.without_right_values, reference.key(outline.shape))
        return outline.keys.case

    def add(self, workload: Workload) -> Workload | None:
        """Return a workload that the job does not name, ready to be built for. None if its case cannot be made."""
        self._recipes.setdefault(workload.label, Recipe(workload))
        try:
            return replace(workload, case=self[workload.label])
        except InputError as error:
            stop_if_raised(error)
            del self._recipes[workload.label]
            return None

    def workload(self, name: str) -> Workload:
        return self._recipes[name].workload

    def seeded(self, label: str) -> list[str]:
        """Return the names of a workload's further cases, if `arguments` takes a seed."""
        workload = self.workload(label)
        if (parameter := self._inputs.seed_parameter(workload)) is None:
            return []
        first = 1 + (parameter.default if isinstance(parameter.default, int) else 0)
        seeds = {f"{label} seed={seed}".strip(): seed for seed in range(first, first + _FURTHER_SEEDS)}
        for name, seed in seeds.items():
            self._recipes.setdefault(name, Recipe(workload, seed))
        return list(seeds)

    def changed(self, name: str, changes: Mapping[str, Change]) -> str | None:
        """Return the name of a case with changed inputs, or None if the reference gives no outputs for those."""
        new = digest(name, changes)
        self._recipes.setdefault(new, replace(self._recipes[name], changes=changes))
        try:
            self._outline(new)
        except InputError as error:
            stop_if_raised(error)
            return None
        return new

    def note_written(self, name: str, chunks: Mapping[str, Chunks]) -> None:
        """Have a case keep a copy of these chunks of its large arrays, whenever it is next opened."""
        recipe, sizes = self._recipes[name], {each.name: each.layout.nbytes for each in self[name].held}
        self._growths[name] += 1
        if self._growths[name] > _MOST_GROWTHS:
            chunks = {array: np.arange(-(-sizes[array] // CHUNK)) for array in chunks}
        more = {array: np.union1d(each, recipe.written.get(array, NO_CHUNKS)) for array, each in chunks.items()}
        self._recipes[name] = replace(recipe, written={**recipe.written, **more})

    def shapes_key(self) -> str:
        return digest(sorted(self._outlines[label].keys.shape for label in self.keys))

    def are_unseeded(self) -> bool:
        """Return whether `arguments` gives other values each time that it is called."""
        workload = self._job.workloads[0]
        again = f"{workload.label} again"
        self._recipes[again] = Recipe(workload, draw=1)
        return self._outline(again).keys.inputs != self._outline(workload.label).keys.inputs
