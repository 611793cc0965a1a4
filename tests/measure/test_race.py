"""The one rule for who is timed again, and when timing stops."""

from collections import Counter
from random import Random

import pytest

from truetune.core.traits import Counts
from truetune.measure.race import Race, Stage


def samples_taken(seconds, noise, **options):
    random, stages = Random(0), [Stage.FIRST, Stage.SECOND, Stage.FINAL]
    race = Race(seconds, stages, Counts(), tick=0.0, precision=0.005, **options)
    found = race.run(lambda order: [seconds[key] * (1 + noise * random.random()) for key in order])
    return Counter({key: len(samples) for key, samples in found.items()})


@pytest.mark.parametrize(
    ("seconds", "noise", "options", "taken"),
    [
        pytest.param(
            {"a": 1e-5, "b": 1e-5, "c": 5e-5}, 0.2, {}, {"a": 35, "b": 35, "c": 3}, id="a clear loser drops out"
        ),
        pytest.param({"a": 1e-5, "b": 5e-5}, 0.2, {}, {"a": 3, "b": 3}, id="it ends when one is left"),
        pytest.param({"a": 1e-5, "b": 1e-5}, 0.001, {}, {"a": 3, "b": 3}, id="it ends when times are precise"),
        pytest.param(
            {"a": 1e-5, "b": 1e-5, "c": 5e-5}, 0.2, {"anchor": "c"}, dict.fromkeys("abc", 35), id="an anchor stays"
        ),
        pytest.param({"a": 1.0, "b": 1.0}, 0.2, {}, {"a": 8, "b": 8}, id="slow candidates get fewer"),
    ],
)
def test_samples_go_where_they_can_change_the_pick(seconds, noise, options, taken):
    assert samples_taken(seconds, noise, **options) == taken
