"""Timing Inductor's candidates. Inductor still builds, picks and caches; only the timer and race are ours."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from truetune.core.notices import DISTURBANCES
from truetune.core.timer import Timer
from truetune.core.traits import Counts
from truetune.devices.torch.instruments import instruments
from truetune.integrations.launches import Launches
from truetune.integrations.triton.outcome import warn
from truetune.measure.race import Race, Stage
from truetune.stats.samples import center

_LIMIT_S = 30.0
_PRECISION = 0.006  # a standard error, as a share of the time, below which more samples change no pick that matters


@contextmanager
def timer_on(device: Any) -> Iterator[Timer]:
    """Give the timer of the device's current stream."""
    current = nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)
    with current, instruments(device) as (_, timer):
        yield timer


def samples_of(launches: Launches) -> dict[Any, list[float]]:
    """Time the candidates in shuffled rounds. Clear losers drop out, and the rest stop once their times are sure."""
    with timer_on(launches.device) as timer:
        time = partial(timer.time, restore=launches.restore, limit_s=_LIMIT_S)
        race = Race(launches.each, [Stage.FIRST, Stage.SECOND, Stage.FINAL], Counts(), timer.clock.tick, _PRECISION)

        def measure(order: list[Any]) -> list[float]:
            seconds = timer.clock.finely([launches.each[key] for key in order], time)
            race.tick = timer.clock.tick
            return seconds

        samples = race.run(measure)
    for notice in dict.fromkeys(timer.notices):
        if notice.kind in DISTURBANCES:
            warn(notice, about="Inductor")
    return samples


def milliseconds(launches: Launches) -> dict[Any, float]:
    return {key: 1e3 * center(each) for key, each in samples_of(launches).items()} if launches.each else {}
