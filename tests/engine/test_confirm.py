"""The confirmation of a brief kernel, some of whose samples are late."""

import pytest
from late_samples import late_job

import truetune as tt


@pytest.mark.parametrize("seed", range(3))
def test_a_gain_that_is_smaller_than_the_delay_is_still_proved(seed):
    result = tt.tune(late_job([6500, 6000]), seed=seed)

    assert (result.verdict, result.best) == ("faster", {"NANOS": 6000})
    assert result.speedup == pytest.approx(6500 / 6000, abs=0.04)


def test_late_samples_make_no_gain_where_there_is_none():
    assert tt.tune(late_job([6001, 6000]), seed=0).verdict == "keep_default"
