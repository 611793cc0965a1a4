"""A job's cases, made when they are wanted and dropped when memory is short."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from truetune.cases.job import Job, KernelReference
from truetune.cases.prepare import prepare_case, seed_parameter
from truetune.cases.repeats import Repeats
from truetune.core.arguments import Case
from truetune.core.errors import InputError
from truetune.core.faults import stop_if_raised
from truetune.core.workload import Workload
from truetune.devices.host.cpu import usable_bytes
from truetune.keys.cases import case_key
from truetune.keys.digest import digest

_FURTHER_SEEDS = 2


def host_budget() -> int:
    """Return how many bytes of cases one process may hold."""
    return usable_bytes() // 4


class Cases:
    """A workload's first case goes by the workload's label, and further ones by longer names.

    Each first case is made once at the start, to be hashed. Those that fit in memory are kept.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._room = job, host_budget()
        self._recipes: dict[str, tuple[Workload, int | None]] = {}  # by name: the workload and the seed
        self._kept: dict[str, Case] = {}
        self._repeats = Repeats()
        self._last: dict[str, Any] = {}  # by argument: the bytes that were last kept, which the next case may share
        self._hashes: dict[int, tuple[Any, str]] = {}  # of the arrays of the last case, by their identity
        self.keys: dict[str, str] = {}
        self.shapes: list[Case] = []  # without their data
        self.are_referenced = job.reference is not None  # whether the reference gives every output
        for workload in (*job.workloads, *job.check_on):
            self._recipes[workload.label] = workload, None
            case = self[workload.label]
            self.keys[workload.label] = self._key(case)
            self.shapes.append(case.without_data())
            self.are_referenced &= all(each.expected is not None for each in case.held if each.role.is_output)

    def __getitem__(self, name: str) -> Case:
        if name in self._kept:
            return self._kept[name]
        case = prepare_case(self._job, *self._recipes[name], self._repeats)
        size = case.nbytes - sum(each.nbytes for name, each in case.data.items() if each is self._last.get(name))
        if size <= self._room:
            self._kept[name], self._room, self._last = case, self._room - size, case.data
        return case

    def _key(self, case: Case) -> str:
        """Where each workload has its pick, an array that they share is hashed only once."""
        if isinstance(reference := self._job.reference, KernelReference):
            return digest(case_key(case.changed(lambda each: replace(each, expected=None))), reference.key(case))
        if not self._job.each:
            return case_key(case)
        earlier, self._hashes = self._hashes, {}

        def hashed(array: Any) -> str:
            self._hashes[id(array)] = earlier.get(id(array)) or (array, digest(array.data))
            return self._hashes[id(array)][1]

        return case_key(case, hashed)

    def add(self, workload: Workload) -> Workload | None:
        """Return a workload that the job does not name, ready to be built for. None if its case cannot be made."""
        is_new = workload.label not in self._recipes
        self._recipes.setdefault(workload.label, (workload, None))
        try:
            return replace(workload, case=self[workload.label].without_data())
        except InputError as error:
            stop_if_raised(error)
            if is_new:
                del self._recipes[workload.label]
            return None

    def workload(self, name: str) -> Workload:
        return self._recipes[name][0]

    def seeded(self, label: str) -> list[str]:
        """Return the names of a workload's further cases, if `arguments` takes a seed."""
        if (parameter := seed_parameter(self._job)) is None:
            return []
        first = 1 + (parameter.default if isinstance(parameter.default, int) else 0)
        seeds = {f"{label} seed={seed}".strip(): seed for seed in range(first, first + _FURTHER_SEEDS)}
        self._recipes |= {name: (self.workload(label), seed) for name, seed in seeds.items()}
        return list(seeds)

    @contextmanager
    def holding(self, case: Case) -> Iterator[str]:
        """Give a name to a case that was made elsewhere."""
        name = case_key(case)
        self._recipes[name], self._kept[name] = (case.workload, None), case
        try:
            yield name
        finally:
            del self._recipes[name], self._kept[name]

    def shapes_key(self) -> str:
        return digest(sorted(map(case_key, self.shapes)))

    def are_unseeded(self) -> bool:
        """Return whether `arguments` gives other values each time that it is called."""
        workload = self._job.workloads[0]
        return self._key(prepare_case(self._job, workload)) != self.keys[workload.label]
