"""What a tuning is for."""

from collections.abc import Sequence
from dataclasses import dataclass

from truetune.engine.session.problem import Problem


@dataclass(frozen=True)
class Goal:
    """One pick for each group of workloads, by time or by energy."""

    groups: Sequence[Sequence[str]]  # of labels: one group of all, or a group for each
    metric: str

    @property
    def has_many_picks(self) -> bool:
        return len(self.groups) > 1

    def groups_among(self, workloads: Sequence[str]) -> list[list[str]]:
        """Return the groups with only these workloads, and in their order.

        >>> Goal([["a"], ["b"], ["c"]], "time").groups_among(["c", "a"])
        [['c'], ['a']]
        """
        places = {label: place for place, group in enumerate(self.groups) for label in group}
        found: dict[int, list[str]] = {}
        for label in workloads:
            found.setdefault(places[label], []).append(label)
        return list(found.values())


def goal_of(problem: Problem) -> Goal:
    groups = [[label] for label in problem.workloads] if problem.job.each else [problem.workloads]
    return Goal(groups, problem.options.objective)
