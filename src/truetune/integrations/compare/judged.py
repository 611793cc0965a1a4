"""What became of each candidate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from truetune.core.errors import InputError, MachineError
from truetune.core.result import Result
from truetune.engine.comparing import Comparisons
from truetune.engine.decide.compare import OldFails
from truetune.integrations.compare.api import objection
from truetune.integrations.compare.task import Task


@dataclass(frozen=True)
class Judged:
    """A candidate has a result, or else an `error` that says why it could not be judged."""

    new: str
    result: Result | None = None
    error: str = ""
    traces: Sequence[Mapping[str, Any]] = ()

    @property
    def speedup(self) -> float | None:
        """None unless it was shown to be right."""
        return self.result.speedup if self.result and not objection(self.result, None) else None

    def objection(self, max_slowdown: float | None) -> str | None:
        return objection(self.result, max_slowdown) if self.result else self.error

    def to_dict(self) -> dict[str, Any]:
        if self.result:
            return {"new": self.new, **self.result.to_dict()}
        return {"new": self.new, "verdict": "error", "detail": self.error}


def judge_each(
    task: Task,
    comparisons: Comparisons,
    news: Sequence[str],
    wants_traces: bool,
    tell: Callable[[int, Judged], None],
    idle: Callable[[], None] = lambda: None,
) -> None:
    """Call `tell` with each candidate's place in `news`, as soon as it is judged. That may be out of order.

    Raises:
        InputError: the old side or the machine is at fault, so that no candidate could be judged.
    """

    async def judge(index: int, new: str) -> None:
        try:
            result = await task.judge(new, comparisons.compare)
            judged = Judged(new, result, traces=task.traces(new, result) if wants_traces else ())
        except (OldFails, MachineError):
            raise
        except (InputError, RuntimeError) as error:  # a RuntimeError means that it broke the code that checks it
            judged = Judged(new, error=str(error))
        tell(index, judged)

    comparisons.run([partial(judge, index, new) for index, new in enumerate(news)], idle)
