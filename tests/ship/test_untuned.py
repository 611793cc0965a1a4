"""A config serves sizes that were not tuned only if it passed on awkward ones."""

import json
import runpy
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from jobs import doubling_job, first_is_default, written
from scripted_sizes import Scripted, Shape
from stores import run

import truetune as tt
from truetune.core.trial import Status

TUNED = [4096, 16384]
UNTUNED = [1, 63, 4095, 4097, 10001, 16385, 1_000_003]
either_way = pytest.mark.parametrize("each", [False, True], ids=["one_pick", "each"])


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tune(
    right, each=False, values=(1, 64), where=(), default=True, workloads=None, db="t.db", status="wrong", **options
):
    """Larger values of V are faster. With one builder they come in order, so none is left untimed as hopeless."""
    space = tt.Space({"V": list(values)}, where, {"V": values[0]} if default else None)
    options = {"workloads": workloads or {"n": TUNED}, "each": each, "reference": dict} | options
    job = tt.Job(Scripted(right, written(Path("diary").absolute(), ""), Status(status)), space, **options)
    return tt.tune(job, db=db, jobs=1)


def checked():
    """Return the configs and workloads that the last tuning checked."""
    with open("diary") as diary:
        return set(diary.read().splitlines())


def exported():
    """Return a function that gives the exported V, or None where the export refuses."""
    done = run("export", "t.db", "-o", "picks.py")
    assert done.exit_code == 0, done.output
    pick = runpy.run_path("picks.py")["pick"]

    def value(*arguments):
        try:
            return pick(*arguments)["V"]
        except ValueError:
            return None

    return value


def in_c(sizes):
    assert run("export", "t.db", "-o", "picks.h").exit_code == 0
    calls = "".join(f'printf("%lld ", k_pick({n}) < 0 ? 0 : k_V[k_pick({n})]);' for n in sizes)
    written(Path("main.c"), f'#include <stdio.h>\n#include "picks.h"\nint main(void) {{ {calls} }}')
    subprocess.run(["cc", "-Wall", "-Werror", "-std=c99", "main.c", "-o", "main"], check=True)
    return [int(each) or None for each in subprocess.check_output(["./main"]).split()]


def table():
    done = run("export", "t.db", "--format", "table")
    return [each["V"] for each in json.loads(done.stdout).values()] if done.exit_code == 0 else done.stderr


@either_way
def test_a_fast_config_that_is_right_everywhere_serves_every_size(each):
    result = tune("True", each)

    assert set(map(exported(), UNTUNED + TUNED)) == set(in_c(UNTUNED)) == set(table()) == {64}
    assert not [warning for warning in result.warnings if "tuned" in warning]


@either_way
@pytest.mark.parametrize(
    "right", ["n % V == 0", "n >= V", "n > 1", "n <= 16384", "n < 32768", "not 4096 < n < 16384", "not 99 < n < 4096"]
)
def test_a_config_that_is_wrong_between_below_or_beyond_serves_only_the_tuned_sizes(each, right):
    tune(f"V == 1 or {right}", each)

    assert list(map(exported(), TUNED + UNTUNED)) == in_c(TUNED + UNTUNED) == [64, 64] + [1] * len(UNTUNED)
    assert table() == [1, 1]
    said = run("export", "t.db", "-o", "picks.py").stderr
    assert "V=64 serves no untuned size of n: on n=" in said
    assert "2 configs: 1 for what was not tuned, and 1 for 2 workloads" in said
    assert ": 1 config for 2 workloads" in run("export", "t.db", "-o", "picks.json").stderr


@either_way
def test_the_next_best_config_takes_the_untuned_sizes(each):
    tune("V < 32 or n % V == 0", each, values=(1, 8, 32, 64))

    assert list(map(exported(), [4096, 10001, 3])) == [64, 8, 8]
    assert table() == [8, 8]


@either_way
@pytest.mark.parametrize("default", [True, False])
def test_a_default_or_first_config_that_is_wrong_on_odd_sizes_does_not_get_them(each, default):
    tune("V == 2 or n % V == 0", each, values=(64, 2), default=default)

    assert list(map(exported(), [4096, 10001, 3, 20001])) == [64, 2, 2, 2]


@either_way
@pytest.mark.parametrize(("right", "on_multiples"), [("n % V == 0", 64), ("n % V**2 == 0", 1)])
def test_a_config_is_checked_on_the_most_awkward_size_that_its_rule_allows(each, right, on_multiples):
    tune(right, each, where="n % V == 0")

    assert list(map(exported(), [4096, 64 * 157, 10001])) == [64, on_multiples, 1]
    assert table() == [1, 1]


@either_way
def test_sizes_on_which_even_the_default_is_wrong_are_refused(each):
    result = tune("n % 8 == 0 and (V < 64 or n % 64 == 0)", each, values=(1, 8, 64))

    sizes = [4096, 10000, 8, 10001, 10004]
    assert list(map(exported(), sizes)) == in_c(sizes) == [64, 8, 8, None, None]
    assert "Export a Python module or a header" in table()
    assert any("No config was found right on n=" in warning for warning in result.warnings)


@either_way
def test_an_op_with_a_least_and_a_greatest_size_is_served_between_them(each):
    tune("3 <= n <= 16384", each)

    assert list(map(exported(), [1, 3, 100, 10001, 16384, 16385])) == [None, 64, 64, 64, 64, None]


@either_way
def test_sizes_for_which_no_case_can_be_made_go_to_the_default(each):
    def arguments(n):
        assert n % 16 == 0
        return {}

    tune("True", each, arguments=arguments)

    assert list(map(exported(), [10000, 10001])) == [64, 1]


@either_way
@pytest.mark.parametrize("broken", [{"where": "V // (n - 1) >= 0"}, {"needs": lambda n: {4096: {}, 16384: {}}[n]}])
def test_a_job_that_raises_on_an_untuned_size_is_still_tuned(each, broken):
    assert tune("True", each, **broken).best == {"V": 64}
    assert exported()(4096) == 64


@either_way
def test_a_size_on_which_nothing_can_be_compared_proves_nothing(each):
    tune("V == 64 or n % 2 == 0", each, reference=None)

    assert list(map(exported(), [10002, 10001])) == [64, None]


@either_way
def test_a_fault_on_one_axis_or_type_costs_only_that(each):
    workloads = {"t": ["a", "b"], "m": [64, 256], "k": [128]}
    tune("V == 1 or (k % 64 == 0 and (t == 'a' or m % 64 == 0))", each, workloads=workloads)

    calls = {("a", 101, 128): 64, ("a", 64, 129): 1, ("a", 101, 129): 1, ("b", 101, 128): 1, ("b", 64, 128): 64}
    pick = exported()
    assert {call: pick(*call) for call in calls} == calls


@either_way
def test_a_fault_that_needs_two_untuned_sizes_at_once_is_found(each):
    tune("V == 1 or m % 64 == 0 or n % 64 == 0", each, workloads={"m": [128], "n": [256]})

    assert [exported()(*call) for call in [(128, 256), (101, 301)]] == [64, 1]


@either_way
@pytest.mark.parametrize(
    ("tuned", "untuned", "size"),
    [
        ([(64, 8), (256, 8)], (101, 8), "n[0]"),
        ([1e4, 1e6], 12345.0, "n"),
        ([0.25, 0.5], 0.3, "n * 256"),
        (["64", "256"], "101", "int(n)"),
    ],
)
@pytest.mark.parametrize("is_right", [True, False])
def test_sizes_in_tuples_floats_and_text_are_checked_too(each, tuned, untuned, size, is_right):
    tune(f"V == 1 or {is_right} or {size} % 8 == 0", each, workloads={"n": tuned})

    assert list(map(exported(), [*tuned, untuned])) == [64, 64, 64 if is_right else 1]


def test_a_named_tuple_keeps_its_names():
    tune("n.rows > 0", workloads={"n": [Shape(64, 8)]})

    assert exported()((101, 9)) == 64


def test_a_failure_in_one_tuning_counts_in_the_others_of_its_job():
    for n in TUNED:
        tune("V == 1 or n < 8192 or n % 64 == 0", workloads={"n": [n // 4]})

    assert [exported()(n) for n in (1024, 1025, 4096, 9999)] == [64, 1, 64, 1]


def test_a_workload_on_which_no_config_is_right_is_refused():
    tune("t == 'a' and n != 16", each=True, workloads={"t": ["a", "b"], "n": [16, 64, 256]})

    assert [exported()(*call) for call in [("a", 16), ("a", 64), ("a", 101), ("b", 64)]] == [None, 64, 64, None]


def test_a_workload_that_was_dropped_because_the_default_crashes_on_it_is_refused():
    tune("t == 'a' and n < 10**6", status="crashed", workloads={"t": ["a", "b"], "n": [64, 10**7]})

    assert [exported()(*call) for call in [("a", 64), ("a", 101), ("a", 10**7), ("b", 64)]] == [64, 64, None, None]


@either_way
def test_a_rule_that_is_a_function_is_an_error_until_it_is_written_as_text(each):
    tune("n % V == 0", each, where=lambda V, n: n % V == 0)

    for format in ("python", "header", "table"):
        done = run("export", "t.db", "--format", format)
        assert (done.exit_code, done.stdout) == (2, "")
        assert "test_untuned.py" in done.stderr and "Write it as text" in done.stderr
    assert run("export", "t.db", "--format", "json").exit_code == 0

    assert tune("n % V == 0", each, where="n % V == 0").measured == 0
    assert list(map(exported(), [64 * 157, 10001])) == [64, 1]


def test_a_function_that_reads_no_size_is_exported():
    tune("True", each=True, where=lambda V, t: V == 1 or t == "a", workloads={"t": ["a", "b"], "n": TUNED})

    assert [exported()(t, 10001) for t in "ab"] == [64, 1]


@either_way
def test_checks_made_under_a_rule_do_not_outlive_it(each):
    tune("n % V == 0", each, where="n % V == 0")
    tune("n % V == 0", each)

    assert exported()(10001) == 1


@either_way
def test_untuned_sizes_get_the_default_until_a_rerun_checks_some(each):
    tune("True", each)
    with closing(sqlite3.connect("t.db")) as sql, sql:
        sql.execute("UPDATE picks SET pick = json_set(pick, '$.reaches', json('[]'), '$.probed_under', NULL)")

    assert list(map(exported(), [4096, 10001, 16384])) == [64, 1, 64]
    assert table() == [1, 1]
    assert "checked on no untuned size" in run("export", "t.db", "-o", "picks.py").stderr

    assert tune("True", each).measured == 0
    assert exported()(10001) == 64


def test_the_checks_are_few_and_made_once_and_only_for_a_pick_that_is_stored():
    def untuned():
        return {each for each in checked() if int(each.rpartition("=")[2]) not in TUNED}

    counts = []
    for db in (None, "t.db", "t.db"):
        tune("True", values=(1, 8, 64), db=db)
        counts.append(len(untuned()))

    assert counts == [0, 4, 0]


def test_a_size_that_may_be_an_exponent_is_not_multiplied():
    tune("True", workloads={"n": [10, 20]})

    assert max(int(each.rpartition("=")[2]) for each in checked()) == 21


def test_a_program_is_checked_against_its_default():
    script = "echo took $(( 640 / {V} )) ms >&2; echo sum $(( {n} / {V} * {V} ))"
    program = tt.Command(["sh", "-c", script], time=r"took (\S+) ms", unit="ms", output="stdout")

    tt.tune(tt.Job(program, first_is_default({"V": [1, 64]}), workloads={"n": TUNED}, tolerance=0), db="t.db")

    assert list(map(exported(), [4096, 10001])) == [64, 1]


@pytest.mark.parametrize("end", ["n / 64 * 64", "(n + 63) / 64 * 64"], ids=["drops_the_tail", "writes_past_the_end"])
def test_a_compiled_default_that_is_broken_on_odd_sizes_gives_way(tmp_path, end):
    body = f"for (int i = 0; i < (V ? n : {end}); i++) y[i] = 2 * x[i];"
    kernel = tt.CKernel(written(tmp_path / "k.c", f"void k(float *y, const float *x, int n) {{ {body} }}"), "k")

    tt.tune(doubling_job(kernel, {"V": [0, 1]}, workloads={"n": np.array([256, 1024])}), db="t.db")

    assert [exported()(n) for n in (3, 515, 2001)] == [1, 1, 1]
