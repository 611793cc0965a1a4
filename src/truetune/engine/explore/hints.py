"""Scores of related jobs, which may guide a search and are never reported."""

from collections.abc import Sequence
from functools import cached_property
from heapq import nlargest
from typing import Any

from truetune.core.config import Config
from truetune.core.record import JobInfo, Record
from truetune.stats.score import scored_trials
from truetune.store import Store

_LOOKED_AT, _USED = 12, 4  # of the latest jobs of this name, those most like the present one are used
_RANKS = 3  # how many of each workload's best configs `picks` returns


class Hints(Sequence[dict[Config, float | None]]):
    """The scores of each related job, nearest first. The store is read only if a strategy looks at them."""

    def __init__(self, store: Store, info: JobInfo, own_id: int) -> None:
        self._store, self._info, self._own_id = store, info, own_id

    def picks(self) -> list[Config]:
        """Return the best configs on the workloads of the nearest job: all the winners, then all the runners-up."""
        trials = [trial for record in self._records[:1] for trial in scored_trials(record)]
        labels = dict.fromkeys(label for trial in trials for label in trial.speedups)
        rankings = [nlargest(_RANKS, trials, key=lambda trial: trial.speedups.get(label, 0.0)) for label in labels]
        picked = [config for record in self._records[:1] if record.pick for config in record.pick.configs]
        ranked = [trial.config for rank in zip(*rankings, strict=True) for trial in rank if trial.speedups]
        return list(dict.fromkeys([*picked, *ranked]))

    @cached_property
    def _scores(self) -> list[dict[Config, float | None]]:
        return [{trial.config: trial.score for trial in scored_trials(record)} for record in self._records]

    @cached_property
    def _records(self) -> list[Record]:
        info = self._info
        recent = [job for job in self._store.jobs(info.name, _LOOKED_AT + 1) if job.id != self._own_id][:_LOOKED_AT]
        records = [record for job in recent if (record := job.record()).baseline]
        records.sort(key=lambda other: (other.info.device != info.device) + (other.info.weights != info.weights))
        return records[:_USED]

    def __len__(self) -> int:
        return len(self._scores)

    def __getitem__(self, index: Any) -> Any:
        return self._scores[index]
