"""One pick for all ranks of a process group."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from truetune.core.config import Config
from truetune.core.notices import Kind, Notice
from truetune.core.trial import Status
from truetune.integrations.triton.choosing import Choice
from truetune.integrations.triton.outcome import Outcome


def agreed(choice: Choice, tune: Callable[[], Outcome]) -> Outcome:
    """Tune, and then take the config that passed on every rank and whose slowest rank is the fastest.

    A rank's own pick was also validated, so those come first. A rank that fails answers too, or the rest would wait.
    """
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return tune()
    given = choice.settings.group
    group = None if given == "world" else given() if callable(given) else given
    answers: list[Any] = [None] * distributed.get_world_size(group)
    own = None
    try:
        outcome = tune()
        pick, trials = choice.listed.describe(outcome.config), outcome.result.trials if outcome.result else ()
        times = {each.config: sum(each.times.values()) for each in trials if each.status is Status.OK and each.times}
        untimed = [outcome.config, *(choice.configs if choice.settings.is_lenient else ())]
        own = pick, times or dict.fromkeys(map(choice.listed.describe, untimed), 0.0)
    finally:
        distributed.all_gather_object(answers, own, group)
    picks, tables = zip(*filter(None, answers), strict=True)

    def rank(config: Config) -> tuple[bool, float]:
        return config not in picks, max(table.get(config, math.inf) for table in tables)

    common = min((each for each in tables[0] if all(each in table for table in tables)), key=rank, default=None)
    if common is None:
        said = Notice(Kind.RANKS_DIFFER, kernel=choice.name)
        return replace(outcome, notices=[*outcome.notices, said])
    return replace(outcome, config=choice.listed(common))
