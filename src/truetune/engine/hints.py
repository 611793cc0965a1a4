"""Scores of related jobs, which may guide a search and are never reported."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from truetune.core.config import Config
from truetune.core.record import JobInfo
from truetune.stats.score import scored_trials
from truetune.store import Store

_LOOKED_AT, _USED = 12, 4


class Hints(Sequence[dict[Config, float | None]]):
    """Reads the store only if a strategy looks."""

    def __init__(self, store: Store, info: JobInfo, own_id: int) -> None:
        self._store, self._info, self._own_id = store, info, own_id

    @cached_property
    def _scores(self) -> list[dict[Config, float | None]]:
        info = self._info
        recent = [job for job in self._store.jobs(info.name) if job.id != self._own_id][:_LOOKED_AT]
        records = [record for job in recent if (record := job.record()).baseline]
        records.sort(key=lambda other: (other.info.device != info.device) + (other.info.weights != info.weights))
        return [{trial.config: trial.score for trial in scored_trials(record)} for record in records[:_USED]]

    def __len__(self) -> int:
        return len(self._scores)

    def __getitem__(self, index: Any) -> Any:
        return self._scores[index]
