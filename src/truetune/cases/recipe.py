"""What makes a case, again and again, in whichever process needs it."""

import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import NamedTuple

from truetune.cases.generators import callers_states, seed_generators
from truetune.cases.inputs import Inputs
from truetune.cases.on_gpu import usable_on
from truetune.cases.prepare import Given, changed_inputs, prepare_case
from truetune.cases.settings import Settings
from truetune.cases.storage import bytes_digest
from truetune.core.arguments import Case
from truetune.core.imports import FRAMEWORKS
from truetune.core.memory import Bytes, Change, Parts
from truetune.core.workload import Workload
from truetune.keys.cases import Digests
from truetune.keys.reach import Reach
from truetune.verify.chunks import Chunks
from truetune.workers import reads
from truetune.workers.packed import Packed


class Made(NamedTuple):
    """A case with the digests of its arrays."""

    case: Case
    digests: Digests

    @staticmethod
    def of(case: Case) -> "Made":
        arrays = *case.held, *case.returned
        return Made(case, {each.name: (bytes_digest(each.data), bytes_digest(each.expected)) for each in arrays})

    def sharing(self, other: "Made | None") -> "Made":
        """Return this case with the other's arrays wherever the name and bytes are equal, so that they exist once."""
        if other is None:
            return self
        theirs = {each.name: each for each in other.case.held if each.data is not None}
        same = {
            each.name: theirs[each.name].data
            for each in self.case.held
            if each.name in theirs and other.digests[each.name][0] == self.digests[each.name][0]
            if (type(each.data), each.misalignment) == (type(theirs[each.name].data), theirs[each.name].misalignment)
        }
        return self._replace(case=self.case.with_data(same))


@dataclass(frozen=True)
class Kept:
    """A case on the host, ready to be sent. Its arrays are held apart from the rest, so that sending copies none."""

    rest: Packed | Case
    arrays: Mapping[str, tuple[Bytes | None, Bytes | Parts | None]]  # the first values and the right ones
    digests: Digests

    @staticmethod
    def of(made: Made, packs: bool) -> "Kept":
        case = usable_on(made.case, None)
        arrays = {each.name: (each.data, each.expected) for each in (*case.held, *case.returned)}
        rest = case.changed(lambda each: replace(each, data=None, expected=None))
        return Kept(Packed(rest, []) if packs else rest, arrays, made.digests)

    @property
    def data(self) -> dict[str, Bytes]:
        return {name: data for name, (data, _) in self.arrays.items() if data is not None}

    def with_data(self, data: Mapping[str, Bytes | None]) -> "Kept":
        return replace(self, arrays={name: (data.get(name, old), right) for name, (old, right) in self.arrays.items()})

    def made(self) -> Made:
        rest = self.rest if isinstance(self.rest, Case) else self.rest.value
        case = rest.changed(lambda e: replace(e, data=self.arrays[e.name][0], expected=self.arrays[e.name][1]))
        return Made(case, self.digests)


@dataclass(frozen=True)
class Recipe:
    workload: Workload
    seed: int | None = None  # for `arguments`. Without one, it is the workload's timed case
    draw: int = 0  # each number gives the global generators other seeds
    changes: Mapping[str, Change] = field(default_factory=dict)  # to its inputs, before the reference sees them
    kept: Kept | None = None  # the case before any changes, if making it again would be slow or give other values
    written: Mapping[str, Chunks] = field(default_factory=dict)  # what launches were seen to write of large arrays


class Maker:
    """Runs a job's recipes in the caller's process, and leaves its settings and random generators as they are."""

    gpu: int | None = None  # whose arrays stay where they are made

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    @reads.lasting()
    def make(self, recipe: Recipe) -> Made:
        if recipe.kept and not recipe.changes:
            return recipe.kept.made()
        inputs = self._ready()

        def give() -> Given:
            self._seed(recipe)
            given = inputs.given(recipe.workload, recipe.seed)
            if not recipe.changes:
                return given, {}
            if recipe.kept:
                return changed_inputs(recipe.kept.made().case, given, recipe.changes)
            base = prepare_case(replace(inputs, reference=None), recipe.workload, lambda: (given, {}), self.gpu)
            return changed_inputs(base, given, recipe.changes)

        return Made.of(prepare_case(inputs, recipe.workload, give, self.gpu))

    def _ready(self) -> Inputs:
        return self._inputs

    def _seed(self, recipe: Recipe) -> None:
        """The caller's generators are left alone."""


class WorkersMaker(Maker):
    """Runs a job's recipes in a worker, under the caller's settings and with seeded random generators."""

    @reads.lasting()
    def __init__(self, inputs: Inputs) -> None:
        functions = [inputs.arguments, inputs.reference]
        reach = Reach(functions, as_copied=True)
        for file in reach.files:  # compiled code may be what opens them
            reads.note(file)
        self._settings, self._fingerprint = Settings.current(reach.names, reach.packages), reach.fingerprint
        self._packed = Packed(inputs, [each for each in functions if callable(each)])
        self._states = callers_states()
        uses_frameworks = not (reach.packages | self._packed.packages).isdisjoint(FRAMEWORKS)
        self.frameworks = [each for each in FRAMEWORKS if uses_frameworks and each in reach.packages | set(sys.modules)]
        torch = sys.modules.get("torch") if uses_frameworks else None
        self._default_device = torch.get_default_device().type if torch else "cpu"
        self.gpu = 0

    def arrived_whole(self) -> bool:
        """Return whether the functions reach the same values here as in the caller, which may have changed a global."""
        inputs = self._ready()
        return Reach([inputs.arguments, inputs.reference], as_copied=True).fingerprint == self._fingerprint

    def make(self, recipe: Recipe) -> Made:
        with nullcontext() if self._default_device == "cpu" else import_module("torch").device(self._default_device):
            return super().make(recipe)

    @reads.lasting()
    def _ready(self) -> Inputs:
        if self.gpu and (torch := sys.modules.get("torch")) and self.gpu < torch.cuda.device_count():
            torch.cuda.set_device(self.gpu)
        self._settings.load_operators()
        inputs: Inputs = self._packed.value
        self._settings.apply()
        return inputs

    def _seed(self, recipe: Recipe) -> None:
        seed_generators(self._states, (recipe.seed, recipe.draw))
