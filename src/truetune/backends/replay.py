"""A backend that looks times up instead of measuring them, so that a search can be judged without a device."""

import math
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any

from truetune.cases.job import Job
from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Backend, Device, Passed, Runnable, Runner
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.traits import Building, Checking, Counts, Cutoff, Hosting, Sampling, Traits
from truetune.core.trial import Failure, Status
from truetune.core.workload import Workload
from truetune.keys.digest import digest
from truetune.space.space import Space

_DETAIL = "so it was recorded."


@dataclass(frozen=True)
class Simulation:
    """How a replay departs from an instant, exact look-up."""

    noise: float = 0.0  # the standard deviation of each sample, as a share of its time
    seed: int | None = None  # of the noise
    build_s: float = 0.0  # slept in each build
    trial_s: float = 0.0  # slept in each config's check
    devices: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.noise <= 1:
            raise InputError(f"noise must be a share from 0 to 1, such as 0.03 for 3%, not {self.noise}.")
        for what, seconds in (("build", self.build_s), ("trial", self.trial_s)):
            if not 0 <= seconds <= 20:
                raise InputError(f"the {what} time must be from 0 to 20 seconds, not {seconds}.")
        if not 1 <= self.devices <= 256:
            raise InputError(f"the number of simulated devices must be from 1 to 256, not {self.devices}.")


class Replay(Backend):
    """Both the kernel and its backend. `outcomes` gives each config's seconds, or the status it failed with.

    With workloads, it gives a mapping of those by workload label. A config with no entry there is screened.
    """

    kind = "Replay"

    def __init__(
        self, name: str, device: str, outcomes: Mapping[Config, Any], simulation: Simulation | None = None
    ) -> None:
        self.name, self._device, self._outcomes = name, device, outcomes
        self._simulation = simulation = simulation or Simulation()
        self._fingerprint = digest([(config.key, each) for config, each in outcomes.items()], simulation.noise)
        instant = not (simulation.build_s or simulation.trial_s)  # such a run is exactly repeatable
        self.traits = Traits(
            # When instant, a batch is asked for, tried and told before the next.
            Building(cached=False, disturbs_timing=instant, instant=instant),
            Hosting(in_process=instant),
            Checking(verifies=False),
            Sampling(
                Counts(1, 1, 24, 32) if simulation.noise else Counts(1, 1, 5, 9),  # the search sees one sample of each
                batch=256 if instant else Sampling.batch,
                beside_leader=False,
                costly=True,
                resolution=0.0,
            ),
            Cutoff(None),
        )

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the outcomes only once. Each simulated device gets a copy, and there may be thousands of outcomes."""
        return vars(self) | {"_outcomes": None, "_packed": self._packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _outcomes=pickle.loads(state["_packed"]))

    @cached_property
    def _packed(self) -> bytes:
        return pickle.dumps(dict(self._outcomes))

    def space(self) -> Space:
        return Space.of(self._outcomes)

    def backend(self, job: Job, cases: Sequence[Case]) -> "Replay":
        return self

    def fingerprint(self) -> str:
        return self._fingerprint

    def devices(self) -> list[Device]:
        return [Device(self._device, index=index) for index in range(self._simulation.devices)]

    def _outcome(self, config: Config, workload: Workload) -> float | Status:
        recorded = self._outcomes[config]
        found: float | Status = (
            recorded.get(workload.label, Status.SCREENED) if isinstance(recorded, dict) else recorded
        )
        return found

    def screen(self, config: Config, workload: Workload, device: Device, built: Artifact | None) -> Failure | None:
        return Failure(Status.SCREENED, _DETAIL) if self._outcome(config, workload) is Status.SCREENED else None

    def build_key(self, config: Config, workload: Workload, device: Device) -> str:
        fails = self._outcome(config, workload) is Status.BUILD_FAILED
        return f"{config.key} fails" if fails and workload.label else config.key

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        if self._simulation.build_s:
            time.sleep(self._simulation.build_s)
        failed = self._outcome(config, workload) is Status.BUILD_FAILED
        return Failure(Status.BUILD_FAILED, _DETAIL) if failed else Artifact(config.key)

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]:
        return nullcontext(
            _Lookup(lambda config: self._outcome(config, case.workload), self._simulation, device, case.workload)
        )


class _Lookup(Runner):
    def __init__(
        self, outcome: Callable[[Config], float | Status], simulation: Simulation, device: Device, workload: Workload
    ) -> None:
        self._outcome, self._simulation = outcome, simulation
        stream = f"{simulation.seed} {device.label} {workload.label}".rstrip()
        self._random = Random(None if simulation.seed is None else stream)

    def check(self, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        if self._simulation.trial_s:
            time.sleep(self._simulation.trial_s)
        outcome = self._outcome(runnable.config)
        return Failure(outcome, _DETAIL) if isinstance(outcome, Status) else Passed(outcome, outcome)

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        noise = self._simulation.noise
        return [float(self._outcome(each.config)) * math.exp(self._random.gauss(0, noise)) for each in order]
