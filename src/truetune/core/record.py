"""All that is known about a job: what the store keeps, and what other tuners' files are read into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from truetune.core.accuracy import Accuracy
from truetune.core.config import Config
from truetune.core.energy import TIME
from truetune.core.explanation import KernelLaunches, Roofline
from truetune.core.notices import Notice
from truetune.core.trial import Figures, Round, Status, Trial


@dataclass(frozen=True)
class JobInfo:
    """A job as it was last tuned. `weights` and `workloads` are keyed by workload label."""

    name: str
    device: str
    arch: str = ""
    parameters: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # a very long axis keeps only its ends
    size: int | None = None  # of the space
    default: Config | None = None
    weights: Mapping[str, float] = field(default_factory=lambda: {"": 1.0})
    workloads: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: {"": {}})
    max_slowdown: float | None = None
    short_names: Mapping[str, str] = field(default_factory=dict)  # of parameters declared by `%RANGE%` lines
    source: str = ""  # a hash of the kernel's source and compiler, the same for all its workloads; empty if unknown
    parts: Mapping[str, str] = field(default_factory=dict)  # a hash of each part of its key, to say which has changed
    each: bool = False  # it has a pick for each workload
    rules: Sequence[str] = ()  # the expressions that name workload axes
    function_rules: Sequence[str] = ()  # the names of the rules that read a size and, as functions, cannot be stored


@dataclass(frozen=True)
class Baseline:
    """The config that scores 1: the default or, where that is missing or fails, a stand-in.

    With a pick for each workload, some workloads may have `stand_ins` of their own. Then `variant` names that mixture
    of configs. The mixture has no trial, and each config in it is tried like any other.
    """

    config: Config
    variant: str
    workloads: Sequence[str]  # those that it can run, cheapest first; the others are dropped for all
    verified: str
    tick: float = 0.0
    first_s: Mapping[str, float] = field(default_factory=dict)  # what its first launch took, by workload
    signature: str = ""
    notices: Sequence[Notice] = ()
    dropped_at_s: float | None = None  # the limit that it ran into on a dropped workload
    stand_ins: Mapping[str, Config] = field(default_factory=dict)  # by workload

    def config_on(self, workload: str) -> Config:
        return self.stand_ins.get(workload, self.config)

    @cached_property
    def configs(self) -> list[Config]:
        return list(dict.fromkeys([self.config, *self.stand_ins.values()]))


@dataclass(frozen=True)
class SizeRange:
    """The untuned sizes on one axis that a config may serve, as it passed on a sample of them.

    It holds for one family of workloads: those that differ only in their sizes.
    """

    config: Config
    family: str
    axis: str
    step: int = 0  # it serves the multiples of this; with 0, no size at all
    least: float | None = None
    most: float | None = None
    failure: str = ""  # how it failed on a size that it does not serve, if it was seen to

    @property
    def is_whole(self) -> bool:
        return (self.step, self.least, self.most) == (1, None, None)

    def covers(self, size: float) -> bool:
        if not self.step or (self.step > 1 and size % self.step):
            return False
        return (self.least is None or size >= self.least) and (self.most is None or size <= self.most)


@dataclass(frozen=True)
class Pick:
    """A verdict, with the figures of its confirmation."""

    best: Config | None
    verdict: str
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    ties: Sequence[Config] = ()
    times: Mapping[str, float] = field(default_factory=dict)
    default_times: Mapping[str, float] = field(default_factory=dict)
    error: float = 0.0
    accuracy: Mapping[str, Accuracy] = field(default_factory=dict)  # by output
    notices: Sequence[Notice] = ()
    search: str = ""
    basis: str = ""  # a hash of the candidates it was chosen from
    request: str = ""  # a hash of the options of a run that went to its end; such a run need not be repeated
    checked: str = ""  # what the pick's validation covered, in one line
    is_blind: bool = False  # the check would have accepted a corrupted output
    validated: Sequence[Config] | None = None  # those that may be shipped; None where all that passed may be
    each: Mapping[str, "Pick"] = field(default_factory=dict)  # by workload, where each has its own
    between: Mapping[str, Sequence[Config]] = field(default_factory=dict)  # by range of untuned sizes: its configs
    reaches: Sequence[SizeRange] = ()
    probed_under: Sequence[str] | None = None  # the rules under which untuned sizes were checked; None if none was
    unserved: Sequence[str] = ()  # untuned workloads on which no config was found right
    objective: str = TIME  # what `speedup` is a ratio of
    joules: Mapping[str, float] = field(default_factory=dict)
    default_joules: Mapping[str, float] = field(default_factory=dict)
    metrics: Figures = field(default_factory=dict)
    timer: str = ""
    kernels: Mapping[str, Sequence[KernelLaunches]] = field(
        default_factory=dict
    )  # of "pick" and "baseline", if explained
    roofline: Mapping[str, Roofline] = field(default_factory=dict)  # by workload

    @property
    def configs(self) -> list[Config]:
        """Every config that it names for the job, a workload or a range of sizes."""
        named = [self.best, *(each.best for each in self.each.values()), *chain(*self.between.values())]
        return [config for config in dict.fromkeys(named) if config is not None]


@dataclass(frozen=True)
class Record:
    """Trials are in the order tried, and carry no score: that comes from the rounds."""

    info: JobInfo
    baseline: Baseline | None = None
    trials: Sequence[Trial] = ()
    rounds: Sequence[Round] = ()  # of times
    pick: Pick | None = None
    energy: Sequence[Round] = ()

    @property
    def has_outputs(self) -> bool:
        """Whether the configs' outputs were checked, if only against each other. Those of a recorded table were not."""
        is_verified = self.baseline is not None and self.baseline.verified != "none"
        passed = {trial.variant for trial in self.trials if trial.status is Status.OK}
        return is_verified or bool(self.pick and self.pick.checked and len(passed) > 1)
