import csv
import io
import json
import re
import runpy
import subprocess

import numpy as np
import pytest
from jobs import KERNELS, doubling, doubling_job, job_file, written
from scripted import ScriptedKernel

import truetune as tt
from truetune.backends.replay import Replay, Simulation
from truetune.cli import main
from truetune.core.backend import Device
from truetune.core.config import Config
from truetune.core.trial import Status


def tiled_job(parameters, sizes, **options):
    kernel = ScriptedKernel(KERNELS / "tiles.c", "twice")
    return doubling_job(kernel, parameters, **{"workloads": {"n": sizes}, "each": True} | options)


def recorded_job(times, sizes, default=None, where=(), devices=1, **options):
    """`times` has a row for each value of A, with microseconds or a status for each size."""
    outcomes = {
        Config(A=a): {f"n={n}": Status(t) if isinstance(t, str) else t * 1e-6 for n, t in zip(sizes, row, strict=True)}
        for a, row in times.items()
    }
    space = tt.Space({"A": list(times)}, where, None if default is None else {"A": default})
    kernel = Replay("k", "d", outcomes, Simulation(devices=devices))
    return tt.Job(kernel, space, **{"workloads": {"n": sizes}, "each": True} | options)


def picks(result, name="A"):
    return [each.best and each.best[name] for each in result.picks]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        monkeypatch.setattr("sys.argv", ["truetune", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert (exit.value.code or 0) == status, printed.err
        return printed

    return run


def exported(run, db="truetune.db"):
    run("export", db, "-o", "picks.py")
    return runpy.run_path("picks.py")["pick"]


SPECIALISTS = {1: [30, 30, 30], 2: [10, 500, 900], 3: [900, 500, 10], 4: [12, 12, 12]}


def test_each_workload_gets_its_own_confirmed_pick_and_the_job_the_best_for_all():
    result = tt.tune(recorded_job(SPECIALISTS, [1, 16, 256], default=1), seed=0)

    assert picks(result) == [2, 4, 3]
    assert [each["speedup"] for each in result.to_dict()["picks"]] == pytest.approx([3, 2.5, 3])
    assert [(each.workload, each.verdict) for each in result.picks] == [({"n": n}, "faster") for n in (1, 16, 256)]
    assert (result.best, result.speedup) == ({"A": 4}, pytest.approx(2.5))
    assert not any(trial.partial for trial in result.trials)


@pytest.mark.parametrize("failure", ["wrong", "crashed", "screened", "build_failed", "timeout"])
def test_a_config_that_fails_on_one_workload_still_wins_the_others(failure, run):
    job = recorded_job({1: [30, 30, 30], 2: [failure, 10, 10], 3: [20, 20, 20]}, [4, 16, 64], default=1)

    result, again = (tt.tune(job, seed=0, db="truetune.db") for _ in range(2))

    assert picks(result) == picks(again) == [3, 2, 2]
    assert (result.best, again.measured) == ({"A": 3}, 0)
    (trial,) = (each.to_dict() for each in again.trials if each.config["A"] == 2)
    assert (trial["failures"]["n=4"]["status"], sorted(trial["times"])) == (failure, ["n=16", "n=64"])
    pick = exported(run)
    assert [pick(n)["A"] for n in (1, 4, 5, 15, 16, 17, 99)] == [3, 3, 3, 3, 2, 2, 2]
    rows = list(csv.DictReader(io.StringIO(run("export", "--format", "csv").out)))
    assert [(each["status"], each["pick"]) for each in rows if each["A"] == "2"] == [
        (failure, "False"),
        ("ok", "True"),
        ("ok", "True"),
    ]


def test_a_workload_that_the_default_cannot_run_gets_a_pick_too():
    times = {1: ["crashed", 30, 30], 2: [40, 10, "wrong"], 3: [20, "wrong", 50]}

    result = tt.tune(recorded_job(times, [1, 2, 3], default=1), seed=0)

    assert picks(result) == [3, 2, 1]
    assert [each.verdict for each in result.picks] == ["default_failed", "faster", "keep_default"]
    assert (result.best, result.verdict, result.is_picked) == (None, "none", True)


def test_a_workload_that_no_config_passes_has_no_pick_and_says_so():
    result = tt.tune(recorded_job({1: ["wrong", 30], 2: ["wrong", 10]}, [1, 2], default=1), seed=0)

    assert (picks(result), result.is_picked) == ([None, 2], False)
    assert any("n=1 has no pick" in each for each in result.warnings)


@pytest.mark.parametrize("rule", ["A <= n", lambda A, n: n >= A])
def test_a_rule_on_an_axis_bars_a_config_only_where_it_breaks(rule):
    times = {1: [30, 30], 8: [10, 10], 64: [5, 5]}

    each, one = (tt.tune(recorded_job(times, [4, 16], where=rule, each=each), seed=0) for each in (True, False))

    assert picks(each) == [1, 8]
    assert [[trial.config["A"] for trial in result.trials] for result in (each, one)] == [[1, 8], [1]]


def test_workloads_may_be_listed_one_by_one():
    job = recorded_job(SPECIALISTS, [1, 16, 256], workloads=[{"n": 256}, {"n": np.int64(1)}])

    assert [(each.workload, each.best["A"]) for each in tt.tune(job).picks] == [({"n": 256}, 3), ({"n": 1}, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workloads": [{"n": 1}, {"m": 1}]}, "workloads 1 and 2 do not both set m, n"),
        ({"workloads": [{"n": 1}, {"n": 1}]}, "listed twice"),
        ({"workloads": [{"n": 1}], "weights": {"n": [1]}}, "one list or a function"),
        ({"each": ["n"]}, "each must be True or False"),
        ({"where": "A < nn"}, "nn, which is neither a parameter nor a workload axis. Did you mean n"),
        ({"where": "A > 999 * n"}, "the space is empty: no config keeps .* on any workload"),
        ({"where": "A <= n", "default": 2, "each": False}, "default .* on n=1. Change one of them, or give each=True"),
        ({"where": "A % (n - 1) == 0"}, "fails at A=1 n=1: ZeroDivisionError"),
    ],
)
def test_a_bad_job_is_refused_with_its_cause(options, message):
    with pytest.raises(tt.InputError, match=message):
        tt.tune(recorded_job(SPECIALISTS, [1, 16, 256], **options))


def smooth_job(sizes, devices=1):
    """Each size has its own best of 400 values of A."""
    times = {a: [10 + 100 * np.log2(a / n) ** 2 for n in sizes] for a in range(1, 401)}
    return recorded_job(times, sizes, default=1, devices=devices)


def test_a_gpus_table_serves_its_own_architecture_and_no_other(run, tmp_path, monkeypatch):
    monkeypatch.setattr(Replay, "devices", lambda self: [Device("d", "9.0")])
    tt.tune(recorded_job(SPECIALISTS, [1, 16, 256], default=1), seed=0, db="truetune.db")
    calls = {(90, 1): 2, (90, 16): 4, (90, 256): 3, (90, 999): 3, (80, 1): 1, (91, 1): 1, (100, 256): 1}

    pick = exported(run)
    run("export", "-o", "picks.h")

    assert {call: pick(*call)["A"] for call in calls} == calls
    held = "".join(f'static_assert(k_A[k_pick{call}] == {a}, "");' for call, a in calls.items())
    subprocess.run(["c++", "-fsyntax-only", written(tmp_path / "use.cpp", f'#include "picks.h"\n{held}')], check=True)


def test_a_config_that_a_rule_bars_from_other_columns_still_serves_the_rows_between_its_own(run):
    sizes = [f"rows={rows} cols={cols}" for rows in (64, 2048) for cols in (770, 4096)]
    outcomes = {Config(A=1): dict.fromkeys(sizes, 12e-6), Config(A=8): dict.fromkeys(sizes, 10e-6)}
    space = tt.Space({"A": [1, 8]}, "cols % A == 0", {"A": 1})
    job = tt.Job(Replay("k", "d", outcomes), space, workloads={"rows": [64, 2048], "cols": [770, 4096]}, each=True)
    tt.tune(job, db="truetune.db")

    pick = exported(run)

    assert [pick(rows=300, cols=cols)["A"] for cols in (770, 4096)] == [1, 8]


def test_the_search_finds_every_specialist_and_stops_by_itself():
    result = tt.tune(smooth_job([3, 20, 110, 350], devices=2), seed=0, jobs=4, devices="all")

    assert max(each.time for each in result.picks) < 10.5e-6
    assert len(result.trials) < 200
    assert "gained little on any workload" in result.search


def test_a_new_workload_starts_from_the_stored_configs(tmp_path):
    first = tt.tune(smooth_job([20, 300]), seed=0, jobs=4, budget=40, db=tmp_path / "db")

    wider = tt.tune(smooth_job([20, 290, 300]), seed=1, jobs=4, budget=5, db=tmp_path / "db")

    assert len(wider.trials) == 5
    assert picks(wider)[::2] == picks(first)


def test_a_size_between_two_specialists_gets_the_config_that_is_good_on_both_sides(run):
    tt.tune(recorded_job({1: [30, 30], 2: [10, 90], 3: [90, 10], 4: [12, 12]}, [16, 256]), db="truetune.db")

    pick = exported(run)

    assert [pick(n)["A"] for n in (1, 16, 17, 100, 255, 256, 9999)] == [2, 2, 4, 4, 4, 3, 3]
    assert json.loads(run("export", "--format", "table", "--axis", "n").out) == {"16": {"A": 2}, "256": {"A": 3}}


def test_near_ties_ship_as_one_config(run):
    times = {1: [1000, 1004, 1003], 2: [1004, 1000, 1004], 3: [1003, 1003, 1000]}
    tt.tune(recorded_job(times, [16, 64, 256]), db="truetune.db")

    pick = exported(run)

    assert len({pick(n)["A"] for n in range(300)}) == 1


def test_a_replay_of_shapes_is_shown_by_every_command(run, tmp_path):
    rows = [f"{m},{n},{a},{1 + abs(a - m) + n / 64}" for m in (1, 4) for n in (8, 64) for a in (1, 2, 4)]
    table = written(tmp_path / "k-gpu.csv", "\n".join(["M,N,A,time_ms", *rows]))

    summary = run("replay", table, "--axes", "M, N", "--each", "--db", "truetune.db").out

    for text in (summary, run("analyze").out):
        assert "2 configs for 4 workloads" in text
        assert [line.split()[2] for line in text.splitlines() if line.startswith("M=")] == ["1", "1", "4", "4"]
    assert [each["best"]["A"] for each in json.loads(run("analyze", "--json").out)["picks"]] == [1, 1, 4, 4]
    run("report", "-o", "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Time against size" in page and "<dt>for each</dt>" in page
    assert re.findall(r">(M=\d N=\d+)</text>", page) == ["M=1 N=8", "M=1 N=64", "M=4 N=8", "M=4 N=64"]
    assert "N varies besides M" in run("export", "--format", "table", "--axis", "M", status=2).err
    assert "K, which is not a column" in run("replay", table, "--axes", "K", status=2).err


def test_a_config_that_is_wrong_between_the_tuned_sizes_is_shipped_only_for_them(run, tmp_path):
    def arguments(n):
        with open(tmp_path / "sizes", "a") as file:
            print(n, file=file)
        return doubling(n)

    job = tiled_job({"SLOPPY": [0, 1], "TILE": [4, 64]}, [16, 4096], arguments=arguments)

    result = tt.tune(job, seed=0, db="truetune.db")

    assert [dict(each.best) for each in result.picks] == [{"SLOPPY": 1, "TILE": 4}, {"SLOPPY": 1, "TILE": 64}]
    assert result.verified == "reference"
    assert "a fresh process" in result.checked
    sizes = [int(each) for each in (tmp_path / "sizes").read_text().split()]
    assert any(16 < n < 4096 and n % 2 for n in sizes)
    pick = exported(run)
    assert [pick(n)["SLOPPY"] for n in (3, 16, 17, 1001, 4096, 4097)] == [0, 1, 0, 0, 1, 0]
    table = json.loads(run("export", "--format", "table").out)
    assert table == {"16": {"SLOPPY": 0, "TILE": 4}, "4096": {"SLOPPY": 0, "TILE": 64}}


def test_configs_that_are_alike_on_the_tuned_sizes_are_each_checked_between_them(run, tmp_path):
    body = "for (int i = 0; i < (DROPS_TAIL ? N & ~3 : N); i++) y[i] = 2 * x[i];"
    source = written(tmp_path / "k.c", f"void twice(float *y, const float *x, int n) {{ {body} }}")
    kernel = tt.CKernel(source, "twice", flags=lambda n: [f"-DN={n}"])

    result = tt.tune(
        doubling_job(kernel, {"DROPS_TAIL": [1, 0]}, workloads={"n": [16, 64]}, each=True), db="truetune.db"
    )

    assert result.trials[0].variant == result.trials[1].variant
    assert exported(run)(33) == {"DROPS_TAIL": 0}


def test_without_a_reference_or_a_default_each_workload_finds_configs_that_agree(run):
    space = tt.Space({"DIES": [16, 0], "TILE": [4, 64]})

    result = tt.tune(tiled_job(space, [16, 4096], reference=None), seed=0, db="truetune.db")

    assert (picks(result, "TILE"), result.picks[0].best["DIES"], result.verified) == ([4, 64], 0, "agreement")
    assert exported(run)(17)["DIES"] == 0


def test_sizes_that_no_config_gets_right_are_named():
    result = tt.tune(tiled_job({"SLOPPY": [1], "TILE": [4, 8]}, [16, 32]), seed=0)

    assert any("No config was found right on n=23" in each for each in result.warnings)


def test_check_judges_the_pick_of_each_workload(run, tmp_path):
    source = written(tmp_path / "tiles.c", (KERNELS / "tiles.c").read_text())
    job = job_file(
        tmp_path, 'job = doubling_job(tt.CKernel("tiles.c", "twice"), {"TILE": [4, 64]}, workloads={"n": [16, 4096]})'
    )
    run("tune", job, "--each")
    assert "n=4096: TILE=64: ok" in run("check", job).out

    source.write_text(source.read_text().replace("2 * x[i]", "(n > 99 && TILE > 4 ? 3 : 2) * x[i]"))

    found = json.loads(run("check", job, "--json", status=1).out)
    assert [each["status"] for each in found["picks"]] == ["ok", "wrong"]
    assert found["status"] == "wrong"


def test_a_function_gets_its_picks_and_a_shared_input_may_change_between_workloads():
    weights = np.zeros(1 << 18, np.float32)

    def arguments(n):
        weights[:] = 1 + (n > 6)  # one array, refilled
        return {"x": np.random.default_rng(n).random(n, np.float32), "w": weights}

    def scaled(x, w, n, ONLY):
        return x * w[0] * (ONLY in (0, n))

    job = tt.Job(
        tt.Function(scaled),
        tt.Space({"ONLY": [4, 0]}, where="ONLY <= n", default={"ONLY": 4}),
        workloads={"n": [3, 4, 5, 6, 7]},
        arguments=arguments,
        reference=lambda x, w: x * w[0],
        each=True,
    )

    result = tt.tune(job, seed=0)

    assert picks(result, "ONLY")[:1] + picks(result, "ONLY")[2:] == [0, 0, 0, 0]
    failures = {label: each.status for label, each in result.trials[0].failures.items()}
    assert failures == {"n=3": "screened", "n=5": "wrong", "n=6": "wrong", "n=7": "wrong"}
    assert result.verified == "reference"


def test_a_program_gets_its_picks():
    program = tt.Command(["sh", "-c", "echo took $(( {TILE} + {n} / {TILE} )) ms"], time=r"took (\S+) ms", unit="ms")
    space = tt.Space({"TILE": [16, 4, 64]}, default={"TILE": 16})

    result = tt.tune(tt.Job(program, space, workloads={"n": [16, 4096]}, each=True))

    assert picks(result, "TILE") == [4, 64]


def test_a_triton_kernel_is_dispatched_only_where_its_grid_covers_the_size(run):
    kernels = pytest.importorskip("triton_kernels")
    job = tt.Job(
        tt.TritonKernel(kernels.faulty, grid=lambda n, BLOCK: max(1, n // BLOCK)),
        tt.Space({"BLOCK": [16, 128]}, default={"BLOCK": 16}),
        workloads={"n": [16, 48]},
        arguments=lambda n: {"out": tt.Out(np.empty(n, "f")), "x": np.linspace(1, 2, n, dtype="f"), "n": n},
        reference=lambda x: {"out": x},
        each=True,
    )

    result = tt.tune(job, jobs=1, db="truetune.db")

    assert result.is_picked and result.verified == "reference"
    assert exported(run)(27) == {"BLOCK": 128}


@pytest.mark.gpu
def test_a_cuda_kernel_is_dispatched_only_where_its_grid_covers_the_size(run, tmp_path):
    source = """extern "C" __global__ void twice(float *y, const float *x, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (!SLOPPY) __nanosleep(20000);
        if (i < n) y[i] = 2 * x[i];
    }"""
    grid = lambda n, SLOPPY: n // 128 if SLOPPY else -(-n // 128)  # noqa: E731
    kernel = tt.CudaKernel(written(tmp_path / "k.cu", source), "twice", grid=grid, block=128)

    result = tt.tune(doubling_job(kernel, {"SLOPPY": [0, 1]}, workloads={"n": [1024, 4096]}, each=True), db="t.db")

    assert picks(result, "SLOPPY") == [1, 1]
    assert [exported(run, "t.db")(90, n)["SLOPPY"] for n in (1024, 2001)] == [1, 0]


@pytest.mark.gpu
def test_the_mixture_of_experts_example_gives_a_table(run):
    job = KERNELS.parents[1] / "examples/moe/job.py"
    run("tune", job, "--budget", 4, "--seed", 0)

    table = json.loads(run("export", "--format", "table", "--axis", "M").out)

    assert (len(table), len(table["4096"])) == (18, 6)


def test_trials_are_not_reused_once_a_stand_in_for_the_default_is_built_differently(tmp_path):
    def tuning(stand_ins_flags):
        kernel = ScriptedKernel(KERNELS / "wait.c", "twice", flags=lambda MICROS: stand_ins_flags * (MICROS == 200))
        space = tt.Space({"MICROS": [100, 200, 300]}, ["MICROS > 100 or n == 64"], {"MICROS": 100})
        return tt.tune(doubling_job(kernel, space, workloads={"n": [64, 128]}, each=True), db=tmp_path / "t.db")

    tuning([])

    assert (tuning([]).reused, tuning(["-DEXTRA=micros = 900;"]).reused) == (3, 0)
