"""What became of a config, and the times it was measured at."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from truetune.core.accuracy import Accuracy
from truetune.core.config import Config

SECONDS, JOULES = "seconds", "joules"
Figures = Mapping[str, Mapping[str, float]]  # the user's metrics: by name, and then by workload label


class Status(StrEnum):
    OK = "ok"
    SCREENED = "screened"
    BUILD_FAILED = "build_failed"
    LAUNCH_FAILED = "launch_failed"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    WRONG = "wrong"
    UNWRITTEN = "unwritten"
    OUT_OF_BOUNDS = "out_of_bounds"
    MODIFIED_INPUT = "modified_input"
    UNSTABLE = "unstable"

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def never_finished(self) -> bool:
        """Whether the candidate gave no output to judge."""
        return self in (Status.SCREENED, Status.BUILD_FAILED, Status.LAUNCH_FAILED, Status.CRASHED, Status.TIMEOUT)


class Cause(StrEnum):
    """Why a config failed, where code must tell that from other failures of the same status. It is stored."""

    REJECTED = "rejected"  # an assertion in the kernel, or its assembler, rules the config out
    UNCALLABLE = "uncallable"  # the compiler refuses the call that is generated from the job's arguments
    OVERRULED = "overruled"  # it had passed, until another config wrote more of the outputs
    SHAPE = "shape"  # a function returns an output of another shape than the baseline's
    TYPE = "type"  # or of the same shape, but another type


@dataclass(frozen=True)
class Failure:
    """Why a candidate cannot be picked."""

    status: Status
    detail: str
    limit_s: float | None = None  # the limit that a timeout ran into
    covers_more: bool = False  # it matches the adopted output wherever that was written, and writes more
    may_be_outside: bool = False  # it or its compiler was killed or lacked memory, which other programs can cause
    cause: Cause | None = None
    accuracy: Mapping[str, Accuracy] = field(default_factory=dict, compare=False)  # of wrong outputs; not stored
    figures: Mapping[str, float] = field(default_factory=dict, compare=False)  # as in `Passed`; not stored


OVERDUE = Failure(Status.TIMEOUT, "it ran past its limit.")


class CandidateError(Exception):
    """Carries a failure out of a launch. `fatal` means that the process can launch nothing more."""

    def __init__(self, failure: Failure, fatal: bool = False) -> None:
        super().__init__(failure, fatal)
        self.failure, self.fatal = failure, fatal


@dataclass(frozen=True)
class Trial:
    """One config's outcome. `score` is its weighted mean speedup over the default, None if it failed.

    A `partial` score covers only some workloads. `times` (seconds), `speedups` and `failures` are keyed by workload
    label. In a job with a pick for each workload, a config that passed on some is `ok`, and has `failures` on the rest.
    """

    config: Config
    status: Status
    detail: str = ""
    score: float | None = None
    partial: bool = False
    times: Mapping[str, float] = field(default_factory=dict)
    speedups: Mapping[str, float] = field(default_factory=dict)
    usage: Mapping[str, int] = field(default_factory=dict)  # the compiler's figures, such as registers
    limit_s: float | None = None
    elapsed_s: float = 0.0  # tuning time spent on the job, over all its runs, when this trial ended
    variant: str = ""  # equal for configs with the same binary and launch, which share their samples
    signature: str = ""  # changes when the config would be built or launched differently
    failures: Mapping[str, Failure] = field(default_factory=dict)
    joules: Mapping[str, float] = field(default_factory=dict)  # of one launch, where its energy was measured
    metrics: Figures = field(default_factory=dict)
    cause: Cause | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the trial as `--json` prints it."""
        fields: dict[str, Any] = {
            "config": dict(self.config),
            "status": self.status.value,
            "detail": self.detail,
            "score": self.score,
            "partial": self.partial,
            "times": self.times,
            "speedups": self.speedups,
            "usage": self.usage,
            "limit_s": self.limit_s,
            "elapsed_s": self.elapsed_s,
        }
        if self.joules:
            fields["joules"] = self.joules
        if self.metrics:
            fields["metrics"] = self.metrics
        if self.failures:
            fields["failures"] = {
                label: {"status": each.status.value, "detail": each.detail} for label, each in self.failures.items()
            }
        return fields


@dataclass(frozen=True)
class Round:
    """Interleaved samples of some variants on one workload and one device.

    They are scored against `anchor`: the baseline, or a variant that was timed beside it on this device.
    A round that `confirms` a pick is kept as evidence and changes no score.
    """

    workload: str
    device: str
    anchor: str
    samples: Mapping[str, Sequence[float]]
    confirms: bool = False
    metric: str = SECONDS  # what the samples measure


def altered(trial: Trial, **changes: Any) -> Trial:
    """Like `dataclasses.replace`, but much faster, which matters for a million trials."""
    copy = object.__new__(Trial)
    object.__setattr__(copy, "__dict__", vars(trial) | changes)
    return copy
