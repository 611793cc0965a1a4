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

    The ranks' own picks are preferred, since those were also validated. A rank that fails still takes part in the
    exchange, or the others would wait for ever.
    """
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return tune()
    group = choice.settings.group
    if group == "world":
        group = None
    elif callable(group):
        group = group()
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

    def preference(config: Config) -> tuple[bool, float]:
        return config not in picks, max(table.get(config, math.inf) for table in tables)

    passed_on_all = [each for each in tables[0] if all(each in table for table in tables)]
    common = min(passed_on_all, key=preference, default=None)
    if common is None:
        said = Notice(Kind.RANKS_DIFFER, kernel=choice.name)
        return replace(outcome, notices=[*outcome.notices, said])
    return replace(outcome, config=choice.listed(common))
