"""Measuring with few processes, since each pays for CUDA's start-up.

One run measures a bundle of workloads. The readings wait in a queue for each variant and workload, and a reading
that becomes a sample leaves its queue: so one run is one observation of each workload, and never two.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from truetune.backends.nvbench.protocol import EXECUTABLE, Reading, measure, sampling_flags, unpack
from truetune.backends.unpacked import Unpacked
from truetune.core.backend import Passed, Runnable, Runner
from truetune.core.trial import CandidateError, Failure

_FEWEST, _MOST = 5, 100  # launches behind one reading
_STEADY_S = 0.02  # fewer launches will do if they take this long together, since a short delay then matters little
_UNKNOWN = 12  # launches, while their time is not known
# The time to sample one workload, and all together. Each of many gets less, since their score averages out the noise.
_SAMPLING_S, _ALL_SAMPLING_S = 0.02, 0.25
_LAUNCH_S = 2e-4  # NVBench's own work around a launch
# The most sampling in one run, which is about the time of CUDA's start-up. Further workloads get a run of their own,
# which is skipped for a variant that has already lost.
_BUNDLE_S = 1.0


class DeviceRuns:
    """The runs on one device, shared by the runners of all workloads. `states` holds each one's arguments."""

    def __init__(self, device: int, states: Mapping[str, Sequence[str]]) -> None:
        self._device, self._states = device, states
        self._executables = Unpacked(unpack)
        self._waiting: dict[tuple[str, str], deque[Reading]] = defaultdict(deque)
        self._seconds: dict[str, float] = {}  # each workload's first reading, kept so that bundles stay the same
        self._untried = dict.fromkeys(states)
        self._flags: list[str] = []

    def peek(self, runnable: Runnable, workload: str, limit_s: float) -> Reading:
        """Return a reading, and keep it for `take`."""
        waiting = self._waiting[runnable.artifact.digest, workload]
        if not waiting:
            self._run(runnable, workload, limit_s)
        return waiting[0]

    def waiting(self, runnable: Runnable) -> list[str]:
        """Return the workloads on which a variant has a reading waiting."""
        return [each for each in self._states if self._waiting.get((runnable.artifact.digest, each))]

    def take(self, order: Sequence[Runnable], workload: str, limit_s: float) -> list[float]:
        for key, count in Counter(runnable.artifact.digest for runnable in order).items():
            while len(self._waiting[key, workload]) > count:  # left by a round that broke off
                self._waiting[key, workload].popleft()
        samples = []
        for runnable in order:
            samples.append(self.peek(runnable, workload, limit_s).seconds)
            self._waiting[runnable.artifact.digest, workload].popleft()
        return samples

    def _run(self, runnable: Runnable, workload: str, limit_s: float) -> None:
        exploring = not runnable.config and workload in self._untried  # base's first run takes every workload
        bundle = list(self._untried) if exploring else self._bundle_of(workload)
        # A CUDA error spoils the states after it, so the one that is asked for goes first.
        bundle = [workload, *(each for each in bundle if each != workload)]
        for each in bundle:
            self._untried.pop(each, None)
        try:
            outcomes = self._measure(runnable, bundle, limit_s)
        except CandidateError as error:
            if len(bundle) == 1:
                raise
            if not exploring:
                detail = f"or on another of the {len(bundle)} workloads in that run, {error.failure.detail}"
                raise CandidateError(replace(error.failure, detail=detail)) from None
            bundle, outcomes = [workload], self._measure(runnable, [workload], limit_s)  # base may fail on just one
        for each, outcome in zip(bundle, outcomes, strict=True):
            if isinstance(outcome, Reading):
                self._seconds.setdefault(each, outcome.seconds)
                self._waiting[runnable.artifact.digest, each].append(outcome)
        if isinstance(outcomes[0], Failure):
            raise CandidateError(outcomes[0])

    def _measure(self, runnable: Runnable, bundle: Sequence[str], limit_s: float) -> list[Reading | Failure]:
        requests = [(self._states[each], self._launches(each)) for each in bundle]
        executable = self._executables.folder(runnable.artifact) / EXECUTABLE
        self._flags = self._flags or ["-d", str(self._device), *sampling_flags(executable)]
        return measure(executable, self._flags, requests, limit_s)

    def _launches(self, workload: str) -> int:
        if workload not in self._seconds:
            return _UNKNOWN
        sampling_s = min(_SAMPLING_S, _ALL_SAMPLING_S / len(self._states))
        launch_s = self._seconds[workload] + _LAUNCH_S
        fewest = max(1, min(_FEWEST, int(_STEADY_S / launch_s)))
        return max(fewest, min(_MOST, int(sampling_s / launch_s)))

    def _bundle_of(self, workload: str) -> list[str]:
        """Return the workloads that run together with this one: those that base has run, packed cheapest first."""
        bundle: list[str] = []
        total_s = 0.0
        for each, seconds in sorted(self._seconds.items(), key=lambda item: item[1]):
            cost_s = self._launches(each) * (seconds + _LAUNCH_S)
            if total_s + cost_s > _BUNDLE_S:
                if workload in bundle:
                    break
                bundle, total_s = [], 0.0
            bundle.append(each)
            total_s += cost_s
        return bundle if workload in bundle else [workload]


class StateRunner(Runner):
    """Measures one workload. NVBench compares no output, so a check only shows that a variant runs."""

    def __init__(self, runs: DeviceRuns, workload: str) -> None:
        self._runs, self._workload = runs, workload

    def check(self, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        reading = self._runs.peek(runnable, self._workload, limit_s)
        return Passed(reading.seconds, reading.wall_s, also_ran=self._runs.waiting(runnable))

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        return self._runs.take(order, self._workload, limit_s)
