"""`tt.compare`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from truetune.cases.job import RangeSetting, ToleranceSetting
from truetune.core.config import Config
from truetune.core.result import Result
from truetune.core.workload import Workload
from truetune.engine.session.options import Options
from truetune.engine.session.session import open_session
from truetune.integrations.compare.original import Original


def compare(
    old: Callable[..., Any],
    new: Callable[..., Any],
    *,
    arguments: Callable[..., Mapping[str, Any]] | Mapping[str, Any],
    reference: Callable[..., Any] | None = None,
    backward: bool = False,
    workloads: Mapping[str, Iterable[Any]] | None = None,
    check_on: Mapping[str, Iterable[Any]] | None = None,
    tolerance: ToleranceSetting | Mapping[str, ToleranceSetting] | None = None,
    ranges: RangeSetting | Mapping[str, RangeSetting] | None = None,
    compare: Callable[[Any, Any], Any] | None = None,
    cache: Literal["cold", "hot"] = "cold",
    trial_timeout: float | None = None,
    devices: Sequence[int] | None = None,
    ray: str | None = None,
    explain: bool = False,
    operations: float | Callable[..., float] | None = None,
    name: str = "new against old",
) -> Result:
    """Check `new` against `old`, and time the two side by side. The other arguments are those of `Job` and `tune`.

    With `reference`, both are checked against that function instead. With `backward`, their backward is timed too.
    The verdict is "wrong", "faster", "slower" or "indistinguishable": overall, and for each workload in `picks`.

    Raises:
        InputError: `old` fails, or the arguments cannot be used. A `new` that fails is a verdict, never an error.
    """
    original = Original(
        old,
        arguments=arguments,
        backward=backward,
        reference=reference,
        workloads=workloads,
        check_on=check_on,
        tolerance=tolerance,
        ranges=ranges,
        compare=compare,
        cache=cache,
        operations=operations,
    )
    job = original.against(new, name)
    options = Options(trial_timeout=trial_timeout, devices=devices, explain=explain)
    with open_session(ray=ray) as session:
        return session.compare(job, options)


def objection(result: Result, max_slowdown: float | None) -> str | None:
    """Return why a comparison fails: `new` is wrong, unchecked, or surely slower on some workload than is allowed."""
    if result.verdict == "wrong":
        return f"new is wrong: {result.trials[-1].detail}"
    if result.verified == "none":
        return "nothing shows that new is right."
    if max_slowdown is None:
        return None
    for pick in result.picks:
        if pick.verdict == "slower" and pick.speedup and pick.interval and pick.interval[1] < 1 / (1 + max_slowdown):
            place = f" on {Workload(Config(pick.workload)).label}" if pick.workload else ""
            return f"new takes {1 / pick.speedup - 1:.1%} longer{place}, and {max_slowdown:.1%} is allowed."
    return None
