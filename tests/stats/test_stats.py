"""The statistics behind a verdict."""

from collections import Counter
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import truetune as tt
from truetune.measure.race import interleave
from truetune.stats.samples import timer_step
from truetune.stats.verdict import gain, median_interval


def as_event(seconds):
    return float(np.float32(seconds * 1e3))


@pytest.mark.parametrize("tick", [0.512e-6, 1e-6])
def test_regret_forgives_one_tick_of_float32_event_times_and_charges_two(tick):
    def regret(pick, best):
        return tt.regret(as_event(pick * tick), as_event(best * tick), as_event(tick))

    assert all(regret(ticks + 1, ticks) == 1.0 for ticks in range(1, 31_251))
    assert all(regret(ticks + 2, ticks) > 1.0 for ticks in range(1, int(1 / tick), 997))
    assert regret(3e7, 2e7) == pytest.approx(1.5)


@pytest.mark.parametrize("step", [32e-9, 512e-9, 1e-6])
def test_the_tick_is_found_from_quantised_readings(step):
    readings = [as_event((1.3e-6 + index * 21e-9) // step * step) / 1e3 for index in range(64)]

    assert timer_step(readings) == pytest.approx(step, rel=1e-3)


@pytest.mark.parametrize(("count", "least"), [(9, 0.94), (32, 0.985)])
def test_the_interval_covers_the_median_of_a_skewed_spread(count, least):
    draws = np.random.default_rng(0).lognormal(size=(3000, count))

    covered = [low <= 1 <= high for low, high in map(median_interval, draws.tolist())]

    assert least < np.mean(covered) < 1


def gain_of(fast, slow, tick=0.0):
    return gain({"": fast}, {"": slow}, {"": 1.0}, {"": 1.0}, tick)


def test_a_gain_of_one_tick_proves_nothing_though_every_sample_shows_it():
    assert gain_of([5.0] * 32, [6.0] * 32, tick=1.0).low == pytest.approx(1.0)
    assert gain_of([5.0] * 32, [7.0] * 32, tick=1.0).low > 1


def test_drift_that_both_sides_share_cancels():
    drift = np.linspace(1, 3, 32)

    found = gain_of(list(drift), list(1.1 * drift))

    assert (found.low, found.high) == pytest.approx((1.1, 1.1))


@given(st.dictionaries(st.integers(0, 9), st.integers(1, 40), min_size=1))
def test_interleaving_gives_each_its_count_spread_over_the_round(counts):
    order = interleave(counts, Random(0))

    assert Counter(order) == counts
    early = Counter(order[: len(order) // 2])
    assert all(abs(early[key] - count / 2) <= 1 + len(counts) for key, count in counts.items())


def test_a_median_of_many_values_has_an_interval():
    assert median_interval(range(2000)) == (941, 1058)
