"""The confirmation of a kernel, some of whose samples are late."""

import pytest
from late_samples import late_job

import truetune as tt
from truetune.engine.session.engine import Engine


@pytest.mark.parametrize("seed", range(3))
def test_a_gain_that_is_smaller_than_the_delay_is_still_proved(seed):
    result = tt.tune(late_job([6500, 6000]), seed=seed)

    assert (result.verdict, result.best) == ("faster", {"NANOS": 6000})
    assert result.speedup == pytest.approx(6500 / 6000, abs=0.04)


def test_late_samples_make_no_gain_where_there_is_none():
    assert tt.tune(late_job([6001, 6000]), seed=0).verdict == "keep_default"


@pytest.mark.parametrize(("nanos", "is_clear"), [(500_000, True), (950_000, False)])
def test_a_clear_gain_is_confirmed_with_fewer_samples_than_a_small_one(nanos, is_clear, monkeypatch):
    counts, measure = [], Engine.measure

    def counting(engine, worker, plans, anchor, confirms=False):
        counts.extend(plans[""].values() if confirms else ())
        return measure(engine, worker, plans, anchor, confirms)

    monkeypatch.setattr(Engine, "measure", counting)
    result = tt.tune(late_job([1_000_000, nanos]), seed=0)

    assert result.verdict == "faster" and result.interval == pytest.approx([1e6 / nanos] * 2, rel=0.005)
    assert (counts == [12, 12]) == is_clear
