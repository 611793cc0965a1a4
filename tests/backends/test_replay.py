import json

import pytest
from typer.testing import CliRunner

import truetune as tt
from truetune.backends.replay import Replay
from truetune.cli import app
from truetune.core.config import Config

BEST = {"A": 13, "B": 21, "C": 3}


def record(path, scale=1.0):
    rows = ["A,B,C,time_ms,status"]
    for a, b, c in ((a, b, c) for a in range(20) for b in range(30) for c in range(4)):
        ms = scale * (1 + ((a - 13) ** 2 + (b - 21) ** 2) / 50 + (3 - c) / 4)
        rows.append(f"{a},{b},{c}," + (",build_failed" if a == 0 else ",launch_failed" if b == 0 else f"{ms},ok"))
    path.write_text("\n".join(rows))
    return path


@pytest.fixture
def file(tmp_path):
    return record(tmp_path / "hill-GPU_1.csv")


def run(*arguments):
    return CliRunner().invoke(app, ["replay", *map(str, arguments)])


def replay(*arguments):
    outcome = run(*arguments, "--json")
    assert outcome.exit_code == 0, outcome.output
    return json.loads(outcome.stdout)


def tried(result):
    return [trial["config"] for trial in result["trials"]]


def test_an_exhaustive_replay_gives_back_the_recording(tmp_path):
    (tmp_path / "k-d.csv").write_text("A,time_ms,status\n3,,build_failed\n1,4,ok\n4,,timeout\n2,1,ok\n5,1.001,ok\n")

    result = replay(tmp_path / "k-d.csv")

    assert [(each["config"]["A"], each["status"]) for each in result["trials"]] == [
        (3, "build_failed"),
        (1, "ok"),
        (4, "timeout"),
        (2, "ok"),
        (5, "ok"),
    ]
    assert (result["job"], result["device"], result["best"], result["verified"]) == ("k", "d", {"A": 2}, "none")
    assert (result["speedup"], result["times"][""]) == pytest.approx((4, 0.001))


@pytest.mark.parametrize("strategy", ["auto", "evolution", "random"])
def test_a_seed_repeats_a_noisy_replay_exactly(file, strategy):
    flags = file, "--budget", 30, "--noise", 0.03, "--strategy", strategy, "--seed"

    first, again, other = (replay(*flags, seed) for seed in (1, 1, 2))

    assert tried(first) == tried(again) != tried(other)
    assert (first["speedup"], first["measured"]) == (again["speedup"], 30)


def test_noise_changes_the_samples(file):
    exact, noisy = (replay(file, "--budget", 9, "--strategy", "random", "--seed", 0, "--noise", n) for n in (0, 0.03))

    assert noisy["times"][""] != exact["times"][""] == pytest.approx(noisy["times"][""], rel=0.1)


def test_with_no_budget_the_search_finds_the_best_and_stops_and_a_rerun_measures_nothing(file, tmp_path):
    first, again = (replay(file, "--seed", 0, "--db", tmp_path / "store.db") for _ in range(2))

    assert (first["best"], first["measured"] < 300, "stopped" in first["search"]) == (BEST, True, True)
    assert (again["best"], again["measured"]) == (BEST, 0)


def test_a_larger_budget_resumes_from_the_store(file, tmp_path):
    first, second = (replay(file, "--seed", 0, "--db", tmp_path / "store.db", "--budget", n) for n in (12, 30))

    assert (second["reused"], second["measured"], tried(second)[:12]) == (12, 18, tried(first))


def test_another_device_guides_the_search_and_is_never_reported(file, tmp_path):
    replay(record(tmp_path / "hill-GPU_2.csv", scale=9), "--seed", 0, "--budget", 60, "--db", tmp_path / "store.db")

    warm, cold = (replay(file, "--seed", 0, "--budget", 4, *db) for db in (["--db", tmp_path / "store.db"], []))

    assert (warm["measured"], warm["reused"], len(warm["trials"])) == (4, 0, 4)
    assert warm["times"][""] < 0.0011 < cold["times"][""]


def test_simulated_devices_spend_the_given_times(file):
    pace = "--build-time", 0.02, "--trial-time", 0.03, "--simulated-devices", 2, "--jobs", 2

    result = replay(file, "--budget", 8, "--strategy", "random", "--seed", 0, *pace)

    assert (result["measured"], result["seconds"]["build"] >= 0.16, result["seconds"]["check"] >= 0.12) == (
        8,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--noise", 3], "0.03 for 3%"),
        (["--trial-time", "nan"], "trial time"),
        (["--simulated-devices", 0], "simulated devices"),
        (["--jobs", 0], "jobs must be"),
        (["--strategy", "modle"], "Did you mean model"),
    ],
)
def test_bad_flags_are_refused(file, flags, message):
    outcome = run(file, *flags)

    assert (outcome.exit_code, message in outcome.output) == (2, True)


def test_a_strategy_of_ones_own_runs_with_the_given_number_in_flight():
    running, most = set(), []

    class Backwards:
        def __init__(self, context):
            self.left = list(context.space)[::-1]

        def ask(self, count):
            asked, self.left = self.left[:count], self.left[count:]
            running.update(asked)
            most.append(len(running))
            return asked

        def tell(self, config, score):
            running.discard(config)

    job = tt.Job(Replay("k", "d", {Config(A=a): 1.0 + a for a in range(20)}))

    result = tt.tune(job, strategy=Backwards, jobs=4, budget=12)

    assert [trial.config["A"] for trial in result.trials] == list(range(19, 7, -1))
    assert max(most) == 4
