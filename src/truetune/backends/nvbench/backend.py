"""One benchmark on one compile-time workload, as the engine sees it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from truetune.backends.nvbench.inputs import BuildInputs
from truetune.backends.nvbench.protocol import list_devices
from truetune.backends.nvbench.recipe import BuildRecipe
from truetune.backends.nvbench.runner import DeviceRuns, StateRunner
from truetune.cases.job import Job
from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Backend, Device, Runner
from truetune.core.config import Config
from truetune.core.notices import Notice
from truetune.core.traits import Building, Checking, Counts, Cutoff, Hosting, Sampling, Traits
from truetune.core.trial import Failure
from truetune.core.workload import Workload
from truetune.keys.digest import digest
from truetune.space.ranges import Range
from truetune.space.space import Space

_OVER_BASE_BUILD, _OVER_BASE_RUN = 10, 50  # as in CCCL, a variant may take this many times as long as base
_USUAL_BUILD_S = 60.0  # the least that base's build counts as, since it may only have been linked, or found in a cache


@dataclass
class NvbenchBackend(Backend):
    """Both the kernel of a job and its backend. `macros` fix the compile-time workload."""

    kind = "nvbench"

    name: str
    ranges: Sequence[Range]
    recipe: BuildRecipe
    inputs: BuildInputs
    base: Artifact
    macros: Mapping[str, str]
    states: Mapping[str, Sequence[str]]  # the arguments that select each workload, by label
    notices: Sequence[Notice] = ()
    _runs: dict[int, DeviceRuns] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.short_names = {each.macro: each.short for each in self.ranges}
        self.traits = Traits(
            building=Building(screens_for_free=True),
            hosting=Hosting(gpus=1),
            checking=Checking(verifies=False),
            # Each sample costs a process. Six pairs are the fewest that give a 95% interval.
            sampling=Sampling(Counts(1, 1, 2, 6), beside_leader=False, costly=True),
            cutoff=Cutoff(1.0, over_default=_OVER_BASE_RUN),
        )

    def space(self) -> Space:
        return Space({each.macro: each.values for each in self.ranges})

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        return self

    def fingerprint(self) -> str:
        return digest(self.inputs.fingerprint, self.macros)

    def devices(self) -> list[Device]:
        return list_devices(self.base)

    def launch(self, config: Config, workload: Workload) -> Sequence[str]:
        return self.states[workload.label]

    def default(self, of_space: Config | None) -> Config:
        return Config()  # base, which is built with no parameter

    def build_limit_s(self, trial_timeout: float | None) -> float:
        return _OVER_BASE_BUILD * max(self.base.details["build_s"] or 0.0, _USUAL_BUILD_S)

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        if not config:
            return self.base
        outcome = self.recipe.build({**config, **self.macros}, device.arch)
        self.inputs.refuse_if_edited()
        return outcome

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]:
        if device.index not in self._runs:
            self._runs[device.index] = DeviceRuns(device.index, self.states)
        return nullcontext(StateRunner(self._runs[device.index], case.workload.label))
