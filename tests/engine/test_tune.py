"""What `tt.tune` promises of a job that works."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from jobs import KERNELS, doubling, doubling_job, first_is_default, job_file, statuses, waiting_job, written
from scripted import ScriptedKernel

import truetune as tt
from truetune.backends.replay import Replay
from truetune.core.config import Config
from truetune.core.trial import Failure, Status
from truetune.engine.session.engine import Engine
from truetune.store import Store

WAIT = ScriptedKernel(KERNELS / "wait.c", "twice")


def test_the_fastest_config_is_picked_with_its_speedup_and_interval():
    noise = "-DEXTRA=static int calls; micros += calls++ % 5 - 2"

    result = tt.tune(waiting_job([400, 800, 100, 200], flags=[noise]))

    assert (result.verdict, result.best, result.measured, result.reused) == ("faster", {"MICROS": 100}, 4, 0)
    assert result.speedup == pytest.approx(4, rel=0.03)
    assert 3.8 < result.interval[0] < result.speedup < result.interval[1] < 4.2
    assert result.times[""] == pytest.approx(100e-6, rel=0.02)


def test_the_real_timer_reads_the_time_that_a_kernel_takes(tmp_path):
    job = doubling_job(tt.CKernel(KERNELS / "wait.c", "twice"), {"MICROS": [100]})

    result = tt.tune(job, db=tmp_path / "t.db")

    with Store(tmp_path / "t.db", read_only=True) as store:
        rounds = store.jobs()[0].record().rounds
    fastest = min(min(samples) for round in rounds for samples in round.samples.values())
    assert fastest == pytest.approx(100e-6, rel=0.1)  # a busy machine only adds time, and not to every sample
    assert 0 < result.tick < 1e-5


def test_equal_variants_keep_the_default_and_are_listed_as_ties():
    result = tt.tune(doubling_job(WAIT, {"MICROS": [200], "TAG": [2, 0, 1]}))

    assert (result.verdict, result.best["TAG"]) == ("keep_default", 2)
    assert [tie["TAG"] for tie in result.ties] == [0, 1]


def test_a_winner_whose_second_round_was_disturbed_still_reaches_the_final():
    hiccup = "-DEXTRA=static int calls; if (MICROS == 300 && ++calls > 6 && calls < 12) micros = 3000"

    result = tt.tune(waiting_job([600, 300], flags=[hiccup]))

    assert (result.verdict, result.best) == ("faster", {"MICROS": 300})


def test_a_tie_goes_to_the_first_config_in_space_order():
    space = tt.Space({"MICROS": [900, 300], "TAG": [5, 3, 4]}, default={"MICROS": 900, "TAG": 4})

    result = tt.tune(doubling_job(WAIT, space), strategy="random", seed=1)

    assert result.best == {"MICROS": 300, "TAG": 5}
    assert result.ties == [{"MICROS": 300, "TAG": 3}, {"MICROS": 300, "TAG": 4}]


def test_timing_waits_for_builds_though_checks_do_not(monkeypatch):
    seen = []

    def noting(method):
        def noted(engine, *arguments, **options):
            seen.append((method.__name__, engine.queue.is_disturbing))
            return method(engine, *arguments, **options)

        monkeypatch.setattr(Engine, method.__name__, noted)

    noting(Engine.first_check), noting(Engine.sample)
    tt.tune(waiting_job(range(100, 112)), strategy="exhaustive", jobs=1)

    assert set(seen) == {("first_check", True), ("first_check", False), ("sample", False)}


def test_configs_with_one_binary_are_measured_once_and_the_idle_parameter_is_named():
    result = tt.tune(doubling_job(WAIT, {"MICROS": [300, 100], "MICRO": [1, 2]}))

    scores = [trial.score for trial in result.trials]
    assert scores[0] == scores[1] != scores[2] == scores[3]
    assert "same binary" in result.trials[3].detail
    assert any("never mentions the parameter MICRO" in warning for warning in result.warnings)


def test_a_budget_counts_distinct_configs_and_a_seed_repeats_them():
    runs = [tt.tune(waiting_job(list(range(1, 40))), budget=4, strategy="random", seed=3) for _ in range(2)]

    tried = [[trial.config["MICROS"] for trial in run.trials] for run in runs]
    assert tried[0] == tried[1] != [1, 2, 3, 4]
    assert (len(set(tried[0])), tried[0][0]) == (4, 1)


def test_a_time_limit_ends_a_search_with_a_pick():
    result = tt.tune(waiting_job(list(range(1000, 6000))), time_limit=1, strategy="exhaustive")

    assert result.best is not None
    assert result.measured < 1000


def test_a_strategy_of_ones_own_is_told_the_scores_in_the_result():
    told = {}

    class Backwards:
        def __init__(self, context):
            self.rest = list(context.space)

        def ask(self, count):
            return [self.rest.pop() for _ in range(min(count, len(self.rest)))]

        def tell(self, config, score):
            told[config] = score

    result = tt.tune(waiting_job([30, 10, 20]), strategy=Backwards)

    assert [trial.config["MICROS"] for trial in result.trials] == [30, 20, 10]
    assert told == {trial.config: trial.score for trial in result.trials}


def test_a_hopeless_variant_is_tried_twice_and_is_stored_with_its_limit(tmp_path):
    log = tmp_path / "launches"
    count = f'-DEXTRA=if (MICROS > 9999) {{ FILE *f = fopen("{log}", "a"); fputc(46, f); fclose(f); }}'
    job = waiting_job([100, 20_000_000], flags=["-include", "stdio.h", count])

    first, again = (tt.tune(job, db=tmp_path / "t.db") for _ in range(2))

    assert (first.trials[1].status, log.read_text()) == ("timeout", "..")
    assert 0 < first.trials[1].limit_s == again.trials[1].limit_s < 2


def test_a_slow_first_launch_does_not_cut_off_the_winner():
    warm_up = "-DEXTRA=static int warm; if (!warm++) micros = 500000"

    result = tt.tune(waiting_job([500, 100], flags=[warm_up]))

    assert result.best == {"MICROS": 100}


def test_a_longer_timeout_retries_what_a_shorter_one_stopped(tmp_path):
    gate = written(tmp_path / "hold", "")
    hold = f'-DEXTRA=while (MICROS == 200 && !access("{gate}", 0)) {{}}'
    job = waiting_job([100, 200], flags=["-include", "unistd.h", hold])
    short = tt.tune(job, db=tmp_path / "t.db", trial_timeout=0.25)
    gate.unlink()

    same, longer = (tt.tune(job, db=tmp_path / "t.db", trial_timeout=seconds) for seconds in (0.25, 0.39))

    assert [statuses(run, "MICROS")[200] for run in (short, same, longer)] == ["timeout", "timeout", "ok"]


def test_the_callers_arrays_never_change_and_every_launch_starts_from_them(tmp_path):
    source = "void add(float *y, float *x, int *lock, int n) { for (int i = 0; i < n; i++) y[i] += x[i] + *lock;"
    kernel = tt.CKernel(written(tmp_path / "k.c", source + " *lock = 1; if (BAD) x[0] = 9; }"), "add")
    y, x, lock = np.arange(8, dtype=np.float32), np.ones(8, np.float32), np.zeros(1, np.int32)

    def in_place(y, x):
        y += x
        return {"y": y}

    arguments = {"y": tt.InOut(y), "x": x, "lock": tt.Scratch(lock), "n": 8}
    result = tt.tune(doubling_job(kernel, {"BAD": [0, 1]}, arguments=lambda: arguments, reference=in_place))

    assert statuses(result, "BAD") == {0: "ok", 1: "modified_input"}
    assert (y.tolist(), x.tolist(), lock.tolist()) == (list(range(8)), [1] * 8, [0])


def test_a_cpp_template_takes_parameters_axes_and_headers(tmp_path):
    written(tmp_path / "lib" / "factor.h", "constexpr int factor = 2;")
    source = """
        #include <factor.h>
        namespace demo {
        template <typename T, int STEP> void twice(T *y, const T *x, int n) {
          for (int i = 0; i < n; i += STEP) y[i] = factor * x[i];
        }
        }
    """
    kernel = tt.CKernel(written(tmp_path / "k.cpp", source), "demo::twice<T, STEP>", include=tmp_path / "lib")

    def arguments(T):
        x = np.arange(64, dtype={"float": np.float32, "double": np.float64}[T])
        return {"y": tt.Out(x), "x": x, "n": 64}

    result = tt.tune(doubling_job(kernel, {"STEP": [1, 2]}, workloads={"T": ["float", "double"]}, arguments=arguments))

    assert statuses(result, "STEP") == {1: "ok", 2: "unwritten"}
    assert set(result.times) == {"T=float", "T=double"}


def test_range_lines_give_the_space(tmp_path):
    source = written(tmp_path / "k.c", "// %RANGE% MICROS us 100:300:100\n" + (KERNELS / "wait.c").read_text())

    result = tt.tune(tt.Job(tt.CKernel(source, "twice"), arguments=doubling))

    assert list(statuses(result, "MICROS")) == [100, 200, 300]


def test_a_job_with_no_output_is_never_called_checked(tmp_path):
    kernel = tt.CKernel(written(tmp_path / "k.c", "int seen; void idle(void) { seen = N; }"), "idle")

    result = tt.tune(tt.Job(kernel, tt.Space({"N": [1, 2]})))

    assert result.verified == "none"
    assert any("too short" in warning for warning in result.warnings)


def test_hot_caches_are_measured_on_request():
    def chase():
        order = np.random.default_rng(0).permutation(2048).astype(np.int32) * 16
        links = np.zeros(2048 * 16, np.int32)
        links[order] = np.roll(order, 1)
        return {"y": tt.Out(np.zeros(1, np.int32)), "links": links}

    cold, hot = (
        tt.tune(tt.Job(tt.CKernel(KERNELS / "chase.c", "chase"), tt.Space({}), arguments=chase, cache=cache))
        for cache in ("cold", "hot")
    )

    assert cold.times[""] > 2 * hot.times[""]


def test_tune_works_from_threads_that_share_a_store_and_tunes_once(tmp_path):
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda _: tt.tune(waiting_job([300, 100]), db=tmp_path / "t.db"), range(3)))

    assert sorted(result.measured for result in results) == [0, 0, 2]
    assert all(result.best == {"MICROS": 100} for result in results)


def test_tune_works_inside_a_running_event_loop_as_in_a_notebook():
    async def cell():
        return tt.tune(waiting_job([300, 100]))

    assert asyncio.run(cell()).best == {"MICROS": 100}


def test_a_script_needs_no_main_guard(tmp_path):
    script = job_file(tmp_path, "print('once', tt.tune(waiting_job([300, 100], compare=lambda a, b: a == b)).best)")

    done = subprocess.run([sys.executable, script], capture_output=True, text=True)

    assert done.stdout == "once {'MICROS': 100}\n", done.stderr


def test_progress_counts_trials_and_names_the_best():
    seen = []

    def watch(progress):
        seen.append(progress)
        time.sleep(0.1)

    tt.tune(waiting_job([300, 100]), progress=watch)

    assert (seen[0].done, seen[-1].done, seen[-1].total, seen[-1].best) == (0, 2, 2, {"MICROS": 100})


def test_a_time_limit_ends_a_search_in_which_nothing_passes():
    outcomes = {Config(P=value): Status.WRONG for value in range(2000)}

    result = tt.tune(tt.Job(Replay("k", "d", outcomes)), time_limit=1e-6, strategy="exhaustive")

    assert result.verdict == "none"
    assert 1 < result.measured < 100


def test_a_vast_tight_space_needs_no_default():
    parameters = {"TAG": range(1, 33), **{f"A{index}": range(1, 33) for index in range(11)}}
    space = tt.Space(parameters, where=" + ".join(parameters) + " == 300")
    job = doubling_job(tt.CKernel(KERNELS / "wait.c", "twice", flags=["-DMICROS=1"]), space)

    assert tt.tune(job, budget=1, strategy="random", seed=0).best in space


def test_a_failed_default_is_not_launched_again_under_another_name(tmp_path):
    log = tmp_path / "launches"
    crash = f'-DEXTRA=if (MICROS == 1) {{ write(open("{log}", O_WRONLY | O_APPEND), "x", 1); _exit(1); }}'
    kernel = tt.CKernel(KERNELS / "wait.c", "twice", flags=["-include", "fcntl.h", "-include", "unistd.h", crash])
    log.touch()

    result = tt.tune(doubling_job(kernel, {"MICROS": [1], "IDLE": [1, 2, 3]}))

    assert [trial.status for trial in result.trials] == ["crashed"] * 3
    assert log.read_text() == "x"


def test_a_parameter_may_choose_the_source_and_a_scalar_may_fill_64_bits(tmp_path):
    for name in "ab":
        written(tmp_path / f"{name}.c", f"int one(void) {{ return 1; }} int {name};")
    source = written(tmp_path / "k.c", "int one(void); void k(unsigned long *y, unsigned long s) { *y = s + one(); }")
    job = tt.Job(
        tt.CKernel(source, "k", flags=lambda PART: [tmp_path / f"{PART}.c"]),
        tt.Space({"PART": ["a", "b"]}),
        arguments={"y": tt.Out(np.empty((), np.uint64)), "s": 2**63},
        reference=lambda s: np.uint64(s + 1),
    )

    assert statuses(tt.tune(job), "PART") == {"a": "ok", "b": "ok"}


@pytest.mark.parametrize("max_slowdown", [None, 0.05])
def test_a_config_dropped_for_a_leader_that_then_fails_gets_its_turn(max_slowdown):
    class Fickle(Replay):
        """P=1 is far ahead, until it is checked again."""

        def open(self, device, case):
            bench, checked = super().open(device, case).enter_result, set()

            def check(variant, *limits, first=bench.check):
                again = variant.config in checked and variant.config["P"] == 1
                checked.add(variant.config)
                return Failure(Status.CRASHED, "late") if again else first(variant, *limits)

            bench.check = check
            return nullcontext(bench)

    kernel = Fickle("k", "d", {Config(P=1): 1.0, Config(P=2): 100.0})
    kernel.traits = replace(kernel.traits, sampling=replace(kernel.traits.sampling, beside_leader=True, costly=False))
    job = tt.Job(kernel, first_is_default({"P": [1, 2]}), workloads={"n": [1, 2]}, weights=[9, 1])

    result = tt.tune(job, max_slowdown=max_slowdown)

    assert (result.verdict, result.best) == ("default_failed", {"P": 2})


def test_a_kernel_may_link_its_own_shared_library_and_make_warnings_errors(tmp_path):
    one = written(tmp_path / "one.c", "int one(void) { return 1; }")
    subprocess.run(["cc", "-shared", "-fPIC", one, "-o", tmp_path / "libone.so"], check=True)
    source = written(tmp_path / "k.c", "int one(void); static void k(int *y, int n) { *y = n + P * one(); }")
    flags = [f"-L{tmp_path}", "-lone", "-Werror", "-Wall", "-Wconversion", "-Wmissing-prototypes"]
    arguments = {"y": tt.Out(np.empty(1, np.int32)), "n": 2}
    job = tt.Job(tt.CKernel(source, "k", flags=flags), tt.Space({"P": [1]}), arguments=arguments, reference=lambda: 3)

    assert statuses(tt.tune(job), "P") == {1: "ok"}
