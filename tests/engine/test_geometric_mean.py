"""A gain on one workload does not make up for an equal loss on another."""

import json

import numpy as np
import pytest
from jobs import job_file
from scripted import spend
from stores import run
from tables import Tabled

import truetune as tt

DEFAULT, UNEVEN, EVEN = [1.0, 1.0], [0.1, 10.0], [0.8, 0.8]


def tuned(*seconds, weights=(1, 1), **options):
    return tt.tune(Tabled(list(seconds)).job(weights=list(weights)), **options)


def taking(*micros):
    def double(x):
        spend(micros[len(x) - 1])
        return 2 * x

    return double


def compared(old, new):
    return tt.compare(old, new, arguments=lambda n: {"x": np.linspace(1, 2, n)}, workloads={"n": [1, 2]})


def test_two_functions_that_trade_equal_gains_are_indistinguishable():
    result = compared(taking(1000, 100), taking(100, 1000))

    assert (result.verdict, result.speedup) == ("indistinguishable", pytest.approx(1, rel=0.01))
    assert [pick.verdict for pick in result.picks] == ["faster", "slower"]


def test_swapping_old_and_new_inverts_the_verdict_and_the_speedup():
    one, other = taking(1600, 100), taking(100, 400)

    there, back = compared(one, other), compared(other, one)

    assert (there.verdict, back.verdict) == ("faster", "slower")
    assert (there.speedup, back.speedup) == pytest.approx((2, 0.5), rel=0.01)


def test_a_config_whose_loss_cancels_its_gain_keeps_its_score_but_is_not_picked():
    result = tuned(DEFAULT, UNEVEN)

    assert (result.verdict, result.best) == ("keep_default", {"V": 0})
    assert max(trial.score for trial in result.trials) == pytest.approx(5.05)
    assert any("V=1 has the best score, 5.050, but its losses cancel its gains" in each for each in result.warnings)


def test_a_config_with_a_lower_score_that_is_really_faster_is_picked():
    result = tuned(DEFAULT, EVEN, UNEVEN, [0.1, 20.0], strategy="exhaustive")

    assert (result.verdict, result.best, result.speedup) == ("faster", {"V": 1}, pytest.approx(1.25))


def test_a_leader_whose_losses_cancel_its_gains_cuts_no_later_config_short():
    assert tuned(DEFAULT, UNEVEN, [0.1, 20.0], EVEN, strategy="exhaustive").best == {"V": 3}


def test_the_weights_count_in_the_geometric_mean():
    result = tuned(DEFAULT, UNEVEN, weights=(3, 1))

    assert (result.verdict, result.speedup) == ("faster", pytest.approx(7.525))


@pytest.mark.parametrize(("rival", "status"), [(UNEVEN, "ok"), ([0.1, 1.0], "lost")])
def test_a_pick_loses_its_check_only_to_a_rival_that_wins_by_both_means(tmp_path, rival, status):
    tuned(DEFAULT, EVEN, [0.9, 0.9], db=tmp_path / "t.db")
    job_file(tmp_path, f"from tables import Tabled\njob = Tabled({[DEFAULT, EVEN, rival]}).job(weights=[1, 1])")

    done = run("check", tmp_path / "job.py", "--db", tmp_path / "t.db", "--json")

    assert json.loads(done.stdout)["status"] == status
