"""A candidate's verdict in one line, and the ranking of many."""

from collections.abc import Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from truetune.core.result import Result
from truetune.core.trial import Status
from truetune.core.units import duration
from truetune.integrations.compare.judged import Judged


def verdict_of(judged: Judged) -> str:
    """Return the result's verdict, or "unverified" in place of a verdict on speed if nothing shows that it is right."""
    if not judged.result:
        return "error"
    if judged.result.verdict != "wrong" and judged.speedup is None:
        return "unverified"
    return judged.result.verdict


def why(judged: Judged) -> str:
    if not (result := judged.result):
        return judged.error
    if result.verdict == "wrong":
        new = result.trials[-1]
        return new.detail if new.status is Status.WRONG else f"({new.status}) {new.detail}"
    return judged.objection(None) or f"{result.speedup:.3f}x the speed of old (interval {_interval(result)})"


def headline(judged: Judged) -> str:
    return f"{verdict_of(judged)}: {' '.join(why(judged).split())}"


def ranking(all_judged: Sequence[Judged]) -> RenderableType:
    """Rank the right candidates by speed, then list the rest. One shares a rank if it overlaps that rank's fastest."""
    right = sorted((each for each in all_judged if each.speedup), key=lambda each: -(each.speedup or 0))
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in ("rank", "candidate", "verdict", "speedup", "interval", "time"):
        table.add_column(name, justify="right" if name in ("rank", "speedup", "time") else "left", overflow="fold")
    rank, leader = 0, None
    for place, each in enumerate(right, 1):
        result = each.result
        assert result
        if not (leader and overlap(result, leader)):
            rank, leader = place, result
        figures = f"{each.speedup:.3f}x", _interval(result), duration(sum(result.times.values()))
        table.add_row(*map(Text, (str(rank), each.new, result.verdict, *figures)))
    for each in all_judged:
        if not each.speedup:
            status = each.result.trials[-1].status if each.result else Status.OK
            kind = "" if status in (Status.OK, Status.WRONG) else f" ({status})"
            table.add_row("", Text(each.new), verdict_of(each) + kind)
    return table


def overlap(one: Result, other: Result) -> bool:
    """Return whether the intervals of two speedups leave open which is the greater."""
    assert one.interval and other.interval
    return one.interval[0] <= other.interval[1] and other.interval[0] <= one.interval[1]


def _interval(result: Result) -> str:
    assert result.interval
    return f"{result.interval[0]:.3f} to {result.interval[1]:.3f}"
