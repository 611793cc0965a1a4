"""The fewest configs that serve every workload."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

_SOLVER_S = 10.0


def fewest(choices: Sequence[Mapping[K, float]]) -> list[K]:
    """Return one of each workload's choices, with as few distinct ones as possible, and then a small loss.

    Each mapping gives the configs that would do for a workload, with their losses, from 0 to 1.

    >>> fewest([{"a": 0.0, "b": 0.01}, {"b": 0.02, "c": 0.0}, {"d": 0.0}])
    ['b', 'b', 'd']
    """
    served: dict[K, list[int]] = {}
    for index, each in enumerate(choices):
        for config in each:
            served.setdefault(config, []).append(index)
    losses = {config: sum(choices[i][config] for i in indices) / len(indices) for config, indices in served.items()}
    kept = _greedy(served, losses, len(choices))
    if len(kept) > 2:  # one config that serves all is always found, so two are already the fewest
        kept = min(kept, _exact(served, losses, len(choices)) or kept, key=len)
    return [min((config for config in each if config in kept), key=each.__getitem__) for each in choices]


def _greedy(served: Mapping[K, list[int]], losses: Mapping[K, float], count: int) -> set[K]:
    left, kept = set(range(count)), set()
    while left:
        config = min(served, key=lambda each: (-len(left.intersection(served[each])), losses[each]))
        kept.add(config)
        left.difference_update(served[config])
    return kept


def _exact(served: Mapping[K, list[int]], losses: Mapping[K, float], count: int) -> set[K] | None:
    """Solve the set cover as an integer program. All losses together cost less than one more config."""
    from scipy.optimize import LinearConstraint, milp
    from scipy.sparse import csc_matrix

    pairs = [(row, column) for column, rows in enumerate(served.values()) for row in rows]
    matrix = csc_matrix(([1] * len(pairs), tuple(zip(*pairs, strict=True))), shape=(count, len(served)))
    costs = [1 + losses[config] / (count + 1) for config in served]
    solution = milp(
        costs,
        constraints=LinearConstraint(matrix, lb=1),
        integrality=1,
        bounds=(0, 1),
        options={"time_limit": _SOLVER_S},
    ).x
    return None if solution is None else {config for config, x in zip(served, solution, strict=True) if x > 0.5}
