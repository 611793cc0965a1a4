"""Judging a solution by its problem's own check, and finding out what truetune's would say."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from truetune.backends.function.criterion import Criterion
from truetune.core.config import Config
from truetune.core.errors import InputError, MachineError
from truetune.core.notices import Kind, Notice
from truetune.core.result import Result, with_notices
from truetune.core.trial import Status
from truetune.core.workload import Workload
from truetune.integrations.compare.original import Original
from truetune.integrations.compare.task import Compare, CompareSetup

_OF_VALUES = Status.WRONG, Status.UNSTABLE  # the failures that depend on a tolerance


@dataclass(frozen=True)
class ProblemResult(Result):
    """The verdict is by the problem's own check. `error` and `accuracy` are by truetune's."""

    passes_by_default: bool | None = None  # with truetune's own checks. None if they could not judge it
    default_detail: str = ""  # why not

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"default_checks": {"passes": self.passes_by_default, "detail": self.default_detail}}


def refuse_other_flags(setup: CompareSetup) -> None:
    flags = {
        "--arguments": setup.arguments,
        "--reference": setup.reference,
        "--backward": setup.backward,
        "--precision": setup.precision,
        "--eval": setup.is_eval,
    }
    if given := [flag for flag, value in flags.items() if value]:
        raise InputError(f"{given[0]} does not go with {setup.old}, which says itself how its op is called.")
    if setup.wants_traces and setup.tolerance is not None:
        raise InputError("--format trace records the problem's own tolerance, so it does not go with --tolerance.")


def distinct_workloads(points: Sequence[Mapping[str, Any]], axis: str, names: Sequence[Any]) -> tuple[Workload, ...]:
    """Return a workload for each point. If two points are alike, all get their `names` as a further axis."""
    workloads = tuple(Workload(Config(each)) for each in points)
    if len({each.label for each in workloads}) == len(workloads):
        return workloads
    return tuple(Workload(Config({**each, axis: name})) for each, name in zip(points, names, strict=True))


class ProblemJudge:
    """A problem's reference with its cases. `settings` are keywords of `Job`."""

    def __init__(
        self, setup: CompareSetup, reference: Callable[..., Any], criterion: Criterion, **settings: Any
    ) -> None:
        self._by_default = Original(reference, **settings, **setup.job_settings())
        self._by_problem = Original(reference, **settings, compare=criterion) if setup.tolerance is None else None

    async def verdict(self, solution: Callable[..., Any], name: str, compare: Compare) -> Result:
        """Judge by the problem's check, and then by truetune's. If the user gave a tolerance, only by that."""
        if not self._by_problem:
            return await compare(self._by_default.against(solution, name))
        result = await compare(self._by_problem.against(solution, name))
        result = with_notices(result, [_in_a_problems_words(each) for each in result.notices])
        trial = result.trials[-1]
        if result.verdict == "wrong" and trial.status not in _OF_VALUES:  # a failure under any check
            return _with_default(result, False, trial.detail)
        try:
            default = await compare(self._by_default.against(solution, name))
        except MachineError:
            raise
        except InputError as error:  # the reference itself may fail those checks
            noted = with_notices(result, [*result.notices, Notice(Kind.DEFAULT_CANNOT_JUDGE, detail=str(error))])
            return _with_default(noted, None, str(error))
        return _merged(result, default)


def _in_a_problems_words(notice: Notice) -> Notice:
    if notice.kind is Kind.BLIND_COMPARE:
        return Notice(Kind.BLIND_PROBLEM, name=notice.values["name"], corruption=notice.values["corruption"])
    return notice


def _merged(result: Result, default: Result) -> Result:
    """Return the result by the problem's check, with what truetune's default check found added to it."""
    passes, passes_by_default = result.verdict != "wrong", default.verdict != "wrong"
    detail = "" if passes_by_default else default.trials[-1].detail
    notices, error = list(result.notices), default.error
    if passes and passes_by_default:
        verified = result.verified if default.verified == "none" else default.verified
        result = replace(result, verified=verified, checked=f"by the problem's check and by ours: {default.checked}")
    elif passes:
        result = replace(result, checked=f"by the problem's check alone: {result.checked}")
        notices.append(Notice(Kind.DEFAULT_REFUSES, detail=detail))
        shares = [
            each["worst"] / each["limit"] for each in default.accuracy.values() if each["worst"] and each["limit"]
        ]
        error = max(shares, default=0.0)
    elif passes_by_default:
        notices.append(Notice(Kind.DEFAULT_PASSES))
    seconds = {name: spent + default.seconds.get(name, 0.0) for name, spent in result.seconds.items()}
    result = replace(result, error=error, accuracy=default.accuracy, seconds=seconds)
    return _with_default(with_notices(result, notices), passes_by_default, detail)


def _with_default(result: Result, passes: bool | None, detail: str) -> ProblemResult:
    values = {each.name: getattr(result, each.name) for each in fields(Result)}
    return ProblemResult(**values, passes_by_default=passes, default_detail=detail)
