"""Tuning for energy, and the user's own metrics."""

import csv
import io
import json
import time
from types import SimpleNamespace

import pytest
from jobs import doubling_job, waiting_job
from metered import metered_job
from stores import run

import truetune as tt
from truetune.devices.energy import CounterMeter
from truetune.report.wording import further_figures, verdict_sentence

# In millijoules: 600, 200 (the fastest), 195, 120 (the least), and one too slow to win even at the idle 50 W.
DRAWS = [(300, 2000), (400, 500), (300, 650), (100, 1200), (60, 4500)]
METRICS = {"=<b>W": lambda joules, seconds: joules / seconds, "V/ms": lambda V, seconds: V / seconds / 1e3}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    db = tmp_path_factory.mktemp("energy") / "t.db"
    return db, tt.tune(metered_job(DRAWS, metrics=METRICS), db=db, objective="energy")


@pytest.mark.xdist_group("energy")
class TestOneTuning:
    def test_the_pick_takes_least_energy_and_a_hopeless_config_gets_no_window(self, tuned):
        _, result = tuned

        assert (result.best, result.verdict, result.verified) == ({"V": 3}, "faster", "reference")
        assert (result.speedup, result.joules[""]) == pytest.approx((5, 0.12))
        assert [trial.config["V"] for trial in result.trials if not trial.joules] == [4]
        assert verdict_sentence(result).startswith("less energy: the default takes 5.000x as much")
        assert further_figures(result)[0] == ("energy", "120 mJ, default 600 mJ")

    def test_energy_and_metrics_reach_every_output(self, tuned, tmp_path):
        db, result = tuned
        own = next(trial for trial in result.trials if trial.config == result.best)
        assert own.metrics["V/ms"][""] == pytest.approx(3 / own.times[""] / 1e3)

        analyzed = json.loads(run("analyze", db, "--json").stdout)
        assert (analyzed["metrics"], analyzed["trials"][0]["metrics"]) == (result.metrics, own.metrics)
        assert run("analyze", db).stdout.split()[6:9] == ["energy", "=<b>W", "V/ms"]
        rows = {row["V"]: row for row in csv.DictReader(io.StringIO(run("export", db, "--format", "csv").stdout))}
        assert [float(rows["3"][name]) for name in ("joules", "'=<b>W")] == [own.joules[""], own.metrics["=<b>W"][""]]
        assert (rows["4"]["joules"], rows["4"]["'=<b>W"]) == ("", "")
        assert json.loads(run("export", db, "--format", "json").stdout)["jobs"][0]["picks"][0]["config"] == {"V": 3}
        run("report", db, "-o", tmp_path / "r.html")
        page = (tmp_path / "r.html").read_text()
        assert "the front" in page and "<th>=&lt;b&gt;W</th>" in page and "<b>W" not in page
        assert "the default</text>" in page and "<h2>Finalists" not in page

    def test_max_slowdown_bounds_the_time_given_up_and_no_config_is_tried_again(self, tuned, tmp_path):
        db = tmp_path / "t.db"
        db.write_bytes(tuned[0].read_bytes())

        result = tt.tune(metered_job(DRAWS), db=db, objective="energy", max_slowdown=0.7)

        assert (result.best, result.measured, result.metrics) == ({"V": 2}, 0, {})


def test_noise_in_the_counter_is_no_saving_and_no_config_is_pruned_by_time():
    job = metered_job([(100, 300), (300, 100), (200, 150), (60, 500)], spread=0.05, workloads={"n": [64, 128]})

    result = tt.tune(job, objective="energy", seed=0)

    assert (result.verdict, result.best) == ("keep_default", {"V": 0})
    assert [len(trial.times) for trial in result.trials] == [2] * 4


def test_the_least_energy_wins_also_if_the_default_dies_when_run_many_times():
    result = tt.tune(metered_job([(0, 2000), (400, 500), (100, 1200)]), objective="energy")

    assert (result.best, result.verdict, result.trials[0].status) == ({"V": 2}, "default_failed", "crashed")


def test_without_a_counter_it_is_an_error():
    with pytest.raises(tt.InputError, match="has no energy counter"):
        tt.tune(waiting_job([1]), objective="energy")


def test_a_window_loses_no_part_of_a_step_of_the_counter(monkeypatch):
    clock = SimpleNamespace(milliseconds=0, perf_counter=lambda: clock.milliseconds / 1000)
    monkeypatch.setattr("truetune.devices.energy.time", clock)

    def joules():
        """A reading takes 7 ms. The counter steps every 100 ms, at 300 W."""
        clock.milliseconds += 7
        return 30 * (clock.milliseconds // 100)

    draw = CounterMeter(joules).window(lambda: time.sleep(0.001) or 1, 0.4, 10)

    assert draw.watts == pytest.approx(300, rel=0.02)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([len], "metrics must map names to functions"),
        ({"GB/s": lambda second: 1}, "the metric GB/s.* second"),
        ({"GB/s": lambda seconds: "fast"}, "the metric GB/s must return a number"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_any_build(metrics, message):
    with pytest.raises(tt.InputError, match=message):
        tt.tune(waiting_job([1], metrics=metrics))


@pytest.mark.gpu
def test_on_a_gpu_the_counter_gives_a_launch_a_plausible_power():
    source = """__global__ void twice(float *y, const float *x, int n) {
      float waste = x[threadIdx.x];
      for (int i = 0; i < WORK; i++) waste = waste * waste + 0.1f;
      if (!blockIdx.x || waste == 123) y[threadIdx.x] = 2 * x[threadIdx.x];
    }"""
    kernel = tt.CudaKernel(lambda: source, "twice", grid=1024, block=1024)

    result = tt.tune(doubling_job(kernel, {"WORK": [20_000, 10_000]}), objective="energy")

    assert (result.best, result.verdict) == ({"WORK": 10_000}, "faster")
    assert 1.6 < result.speedup < 2.4 and 10 < result.joules[""] / result.times[""] < 1500
