"""One score over many workloads."""

import json
import tempfile
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import first_is_default, written
from scripted_sizes import Scripted
from tables import Tabled
from typer.testing import CliRunner

import truetune as tt
from truetune.cli import app
from truetune.core.workload import expand, suite_workload
from truetune.search.exhaustive import Exhaustive
from truetune.stats.score import score

EXPONENTS = ["16", "20", "24", "28"]


def narrowed(kept, count):
    """Return some workloads of an `{io}` axis, as `-a` makes them."""
    return [suite_workload(None, {"n{io}": str(each)}, {"n{io}": list(map(str, range(count)))}) for each in kept]


def analyzed(db):
    return json.loads(CliRunner().invoke(app, ["analyze", str(db), "--json"], catch_exceptions=False).stdout)


def by_value(result):
    return {trial.config["V"]: trial for trial in result.trials}


def test_later_values_of_an_ordered_axis_weigh_more():
    assert [round(each.weight, 6) for each in expand({"n{io}": EXPONENTS})] == [0.6, 0.910557, 0.98, 0.995528]
    assert [round(each.weight, 6) for each in expand({"n{io}": [1, 2], "m": [1, 2]})] == [0.6, 0.6, 0.98, 0.98]


@pytest.mark.parametrize(
    ("speedups", "expected"),
    [([0.9, 1.0, 1.1, 1.2], 1.068015), ([1, 1], 1.0), ([0.9, 1.2], 1.051179), ([1.05, 1.08], 1.065118)],
)
@pytest.mark.parametrize("how", ["narrowed", "skipped"])
def test_the_score_keeps_the_declared_weights_on_part_of_an_axis(speedups, expected, how):
    missing = [None] * (4 - len(speedups))
    table = Tabled([missing + [1.0] * len(speedups), missing + [1 / each for each in speedups]])
    job = table.job(workloads=narrowed(range(len(missing), 4), 4)) if how == "narrowed" else table.job()

    assert round(by_value(tt.tune(job))[1].score, 6) == expected


def test_an_ordered_axis_and_a_plain_one_multiply():
    workloads = expand({"n{io}": [1, 2], "m": [1, 2]})
    speedups = dict(zip((each.label for each in workloads), [1.0, 1.1, 1.2, 1.3], strict=True))

    assert round(score(speedups, {each.label: each.weight for each in workloads}), 6) == 1.174051


@pytest.mark.parametrize(("value", "weight"), [("21", 0.910557), ("3", 0.6), ("40", 0.995528), ("odd", 0.995528)])
def test_an_undeclared_value_weighs_as_its_nearest_neighbour(value, weight):
    assert round(suite_workload(None, {"n{io}": value}, {"n{io}": EXPONENTS}).weight, 6) == weight


@pytest.mark.parametrize("weights", [[1, 3], {"n": [1, 3]}, lambda n: 1 + 2 * n])
def test_weights_given_outright_replace_those_by_position(weights):
    assert tt.tune(Tabled([[1.0, 1.0], [1.0, 0.5]]).job(weights=weights)).speedup == pytest.approx(1.75)


@pytest.mark.parametrize(
    ("axes", "weights", "message"),
    [
        ({"n": [1, 2]}, [1], "must be 2 positive numbers"),
        ({"n": [1, 2]}, [1, 0], "must be 2 positive numbers"),
        ({"n": [1, 2]}, {"N": [1, 2]}, "Did you mean n"),
        ({"n": [1, 1]}, None, "repeats a value"),
        ({"n": [1], "n{io}": [2]}, None, "n is a workload axis twice"),
        ({"n": []}, None, "has no values"),
        ({"n": 5}, None, "must be a list"),
        ({5: [1]}, None, "name must be a string"),
        ({"n": range(10**12)}, None, "more than 10,000"),
    ],
)
def test_bad_axes_and_weights_are_refused(axes, weights, message):
    with pytest.raises(tt.InputError, match=message):
        expand(axes, weights)


@st.composite
def experiments(draw):
    count = draw(st.integers(2, 4))
    row = st.lists(st.sampled_from([None, 0.2, 0.5, 0.9, 1.0, 1.0, 1.1, 2.0, 30.0]), min_size=count, max_size=count)
    seconds = draw(st.lists(row, min_size=2, max_size=7))
    kept = draw(st.lists(st.integers(0, count - 1), min_size=1, unique=True))
    seconds[0][kept[0]] = 1.0
    return seconds, kept, draw(st.integers(1, len(seconds)))


@settings(max_examples=40)
@given(experiments(), st.booleans(), st.sampled_from([0, 0.02]))
def test_the_search_the_result_and_analyze_give_the_same_number(experiment, steady, noise):
    seconds, kept, first_budget = experiment
    random, told = Random(0), {}
    table = Tabled(seconds, steady, lambda: 1 + noise * random.random())
    job = table.job(workloads=narrowed(kept, len(seconds[0])))

    class Listener(Exhaustive):
        def tell(self, config, score):
            told[config["V"]] = score
            super().tell(config, score)

    with tempfile.TemporaryDirectory() as folder:
        for budget in (first_budget, None):  # the second run resumes the first
            told.clear()
            result = tt.tune(job, budget=budget, strategy=Listener, db=Path(folder, "db"), seed=0)
            scores = {value: trial.score for value, trial in by_value(result).items()}
            assert told == scores
            assert {each["config"]["V"]: each["score"] for each in analyzed(Path(folder, "db"))["trials"]} == scores

    assert len(scores) == len(seconds)
    for value, trial in by_value(result).items():
        run = [each for each in kept if seconds[0][each] and (not trial.partial or f"n{{io}}={each}" in trial.times)]
        weights = {each: 1 - 0.4 * 0.0025 ** (each / len(seconds[0])) for each in run}
        if all(seconds[value][each] for each in run):
            total = sum(weight * seconds[0][each] / seconds[value][each] for each, weight in weights.items())
            assert trial.score == pytest.approx(total / sum(weights.values()), rel=4 * noise + 1e-9)
        else:
            assert trial.score is None


def test_a_workload_that_the_default_cannot_run_is_dropped_for_all():
    table = Tabled([[1.0, None], [0.5, None], [0.9, 0.001]])

    result = tt.tune(table.job())

    assert (result.best, list(result.times)) == ({"V": 1}, ["n=0"])
    assert (2, 1) not in table.ran
    assert any("dropped" in warning for warning in result.warnings)


def test_a_variant_that_fails_a_workload_of_the_default_has_no_score_and_ranks_last(tmp_path):
    result = tt.tune(Tabled([[1.0, 2.0], [0.1, None], [1.2, 2.4]]).job(), db=tmp_path / "db")

    assert (by_value(result)[1].score, by_value(result)[1].detail) == (None, "on n=1, it crashed.")
    assert [each["config"]["V"] for each in analyzed(tmp_path / "db")["trials"]] == [0, 2, 1]


def test_max_slowdown_bars_a_pick_that_loses_on_one_workload_also_after_the_fact(tmp_path):
    job = Tabled([[1.0, 2.0], [1.3, 0.5], [1.04, 1.5]]).job()

    results = [tt.tune(job, max_slowdown=limit, db=tmp_path / "db") for limit in (0.05, None, 0.01, 0.5)]

    assert [result.best["V"] for result in results] == [2, 1, 0, 1]
    reason = "V=1 has the best score, 2.773, but takes 30.0% longer than the default on n=0."
    assert [reason in " ".join(result.warnings) for result in results] == [False, False, True, False]


def test_a_variant_that_is_hopeless_on_the_cheap_workloads_never_runs_the_dear_one(tmp_path):
    table = Tabled([[100.0, 1.0, 2.0], [90.0, 0.9, 1.8], [1000.0, 10.0, 20.0]])

    result = tt.tune(table.job(), db=tmp_path / "db")

    assert (2, 0) not in table.ran
    assert {value: trial.partial for value, trial in by_value(result).items()} == {0: False, 1: False, 2: True}
    assert by_value(result)[2].score == pytest.approx(0.1)
    assert analyzed(tmp_path / "db")["trials"][-1]["partial"]
    assert "1 more were pruned early" in CliRunner().invoke(app, ["export", str(tmp_path / "db")]).stderr


def test_a_config_for_untuned_sizes_is_checked_on_all_of_check_on(tmp_path):
    """V=32 stands in for the pick on odd sizes, and so meets n=1 before it is validated."""
    diary = written(tmp_path / "diary", "")
    kernel = Scripted("V < 64 or n < 100 or n % 2 == 0", diary)
    sizes = {"workloads": {"n": [4096, 16384]}, "check_on": {"n": [1, 63]}}

    result = tt.tune(
        tt.Job(kernel, first_is_default({"V": [1, 32, 64]}), reference=dict, **sizes), db=tmp_path / "t.db"
    )

    assert result.best == {"V": 64}
    assert "V=32 n=63" in diary.read_text().splitlines()
