"""Timing Inductor's candidates. It builds, picks and caches by itself, so it takes only the timer and the race."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from random import Random
from typing import Any

import torch

from truetune.backends.triton.platform import Timing, instruments
from truetune.core.traits import Counts
from truetune.integrations.launches import Launches
from truetune.measure import race
from truetune.stats.samples import center, noise

_LIMIT_S = 30.0
_PRECISION = 0.006  # a standard error, as a share of the time, below which more samples change no pick that matters
_FEWEST_FOR_NOISE = 4  # differences between neighbouring samples


@contextmanager
def timer_on(device: Any) -> Iterator[Timing]:
    """Give the timer of the device's current stream."""
    current = nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)
    with current, instruments(device) as (_, timer):
        yield timer


def samples_of(launches: Launches) -> dict[Any, list[float]]:
    """Time the candidates in shuffled rounds. Clear losers drop out, and the rest stop once their times are sure."""
    samples: dict[Any, list[float]] = {key: [] for key in launches.each}
    counts, random = dict.fromkeys(samples, Counts()[race.HEAT]), Random(0)
    with timer_on(launches.device) as timer:
        for stage in (race.SECOND, race.FINAL, None):
            order = race.interleave(counts, random)
            times = timer.time([launches.each[key] for key in order], launches.restore, _LIMIT_S)
            for key, new in race.grouped(order, times).items():
                samples[key] += new
            running = {key: samples[key] for key in counts}
            best, spread = min(map(center, running.values())), noise(running.values()) or 0.0
            close = [key for key, each in running.items() if not race.clearly_slower(each, best, spread, timer.tick)]
            taken = min(len(samples[key]) for key in close)
            known = sum(len(each) - 1 for each in running.values()) >= _FEWEST_FOR_NOISE
            won = len(close) == 1 < len(samples)
            if stage is None or won or (known and spread / math.sqrt(taken) < _PRECISION):
                break
            counts = dict.fromkeys(close, race.depth(stage, Counts(), best))
    return samples


def milliseconds(launches: Launches) -> dict[Any, float]:
    return {key: 1e3 * center(each) for key, each in samples_of(launches).items()} if launches.each else {}
