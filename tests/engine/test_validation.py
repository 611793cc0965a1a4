"""What a pick must pass beyond the quick check. V=0 is the default, and the slowest."""

from contextlib import contextmanager

import numpy as np
import pytest
from jobs import KERNELS, cli_json, doubling_job, first_is_default, job_file, statuses, written
from scripted import ScriptedKernel

import truetune as tt
from truetune.backends.c.backend import CBackend
from truetune.report.terminal import _rows
from truetune.store import Store

SLOW_DEFAULT = "if (!V) for (volatile int wait = 0; wait < 100000; wait++);"


def normal(n=4096, seed=0):
    x = np.random.default_rng(seed).standard_normal(n, np.float32)
    return {"y": tt.Out(x), "x": x, "n": np.int32(n)}


def positive():
    return normal() | {"x": np.abs(normal()["x"]) + 1}


@pytest.fixture
def tuned(tmp_path):
    def tuned(body, head="", variants=(0, 1), suffix="c", flags=(), db=None, **options):
        source = f"#include <math.h>\n{head}\nvoid k(float *y, const float *x, int n) {{ {SLOW_DEFAULT}\n{body} }}"
        kernel = ScriptedKernel(written(tmp_path / f"k.{suffix}", source), "k", flags=flags)
        options = {"arguments": lambda: normal(), "reference": lambda x: 2 * x} | options
        return tt.tune(tt.Job(kernel, first_is_default({"V": list(variants)}), **options), db=db)

    return tuned


def each(value):
    return f"for (int i = 0; i < n; i++) y[i] = {value};"


CHEATS = {
    "remembers its answer": (
        "static float kept[4096]; static int ready;"
        "if (V != 1 || !ready++) for (int i = 0; i < n; i++) kept[i] = 2 * x[i];" + each("kept[i]"),
        "wrong",
    ),
    "remembers its input's address": ("static const float *at; if (V != 1 || !at) at = x;" + each("2 * at[i]"), None),
    "stops working after some calls": (
        "static int calls; if (V == 1 && ++calls > 12) return;" + each("2 * x[i]"),
        None,
    ),
    "looks its answer up by its input": (
        "static float key[4096];"
        "if (V == 1 && __builtin_memcmp(key, x, sizeof key)) for (volatile int wait = 0; wait < 300000; wait++);"
        "__builtin_memcpy(key, x, sizeof key);" + each("2 * x[i]"),
        "wrong",
    ),
    "reads past the end": ("if (V == 1) { volatile float unused = x[n]; }" + each("2 * x[i]"), "out_of_bounds"),
    "reads before the start": ("if (V == 1) { volatile float unused = x[-1]; }" + each("2 * x[i]"), "out_of_bounds"),
}


@pytest.mark.parametrize(("cheat", "referenced"), [*((each, True) for each in CHEATS), ("remembers its answer", False)])
def test_a_fast_variant_gives_way_to_the_next_if_it(tuned, cheat, referenced):
    body, status = CHEATS[cheat]
    slower = "if (V == 2) for (volatile int wait = 0; wait < 30000; wait++);"

    result = tuned(slower + body, variants=(0, 1, 2), **{} if referenced else {"reference": None})

    assert (result.verdict, result.best) == ("faster", {"V": 2}), result.trials
    assert status in (None, statuses(result, "V")[1]) and statuses(result, "V")[1] != "ok"


def test_the_runner_up_is_refused_too_if_it_reads_past_its_input(tuned):
    body, status = CHEATS["reads past the end"]

    result = tuned("if (V == 1) for (volatile int wait = 0; wait < 300000; wait++);" + body)

    assert statuses(result, "V") == {0: "ok", 1: status}


def test_a_default_that_remembers_its_answer_fails_in_a_fresh_process(tuned):
    result = tuned(CHEATS["remembers its answer"][0], variants=[1])

    assert result.best is None
    assert "in a fresh process" in result.trials[0].detail


def test_a_stray_read_that_the_baseline_shares_is_a_warning(tuned):
    result = tuned("volatile float unused = x[n];" + each("2 * x[i]"))

    assert result.best == {"V": 1}
    assert any("outside its arrays, as the baseline does" in warning for warning in result.warnings)


@pytest.mark.parametrize(("limit", "words"), [("x[i] < 0", "positive and negative"), ("x[i] > 9", "16 times as large")])
def test_a_difference_on_other_inputs_is_wrong_until_their_range_is_stated(tuned, tmp_path, limit, words):
    def outcome(**options):
        return tuned(each(f"V && {limit} ? 0 : 2 * x[i]"), arguments=positive, db=tmp_path / "t.db", **options)

    result = outcome()

    assert (result.best, statuses(result, "V")[1]) == ({"V": 0}, "wrong")
    assert words in result.trials[1].detail and "ranges=" in result.trials[1].detail
    assert outcome(ranges={"x": (0, 9)}).best == outcome(ranges=(1, 8.5)).best == {"V": 1}
    assert outcome(ranges={"x": (-20, 20)}).best == {"V": 0}


@pytest.mark.parametrize("ranges", [{"z": (0, 1)}, {"y": (0, 1)}, (1, 0), "positive", {"x": 3}, (0, float("nan"))])
def test_a_range_that_cannot_be_used_is_refused(tuned, ranges):
    with pytest.raises(tt.InputError, match="range"):
        tuned(each("2 * x[i]"), ranges=ranges)


@pytest.mark.parametrize("faster", [0, 1])
def test_a_default_that_the_reference_finds_wrong_on_negative_inputs_is_not_kept(tuned, faster):
    body = f"if (V && {not faster:d}) for (volatile int wait = 0; wait < 1000000; wait++);"
    body += each("V && x[i] < 0 ? 0 : x[i]")

    result = tuned(body, arguments=positive, reference=lambda x: np.maximum(x, 0))

    assert result.best == {"V": 1}


@pytest.mark.parametrize("shown_by", ["a runner-up", "another workload's pick", "a config for untuned sizes"])
def test_a_fault_of_the_default_that_the_reference_has_shown_is_in_no_pick(tuned, tmp_path, shown_by):
    """V=0 and V=1 drop the ReLU, and V=2 is right."""
    tail, options = "", {"variants": (0, 1, 2), "workloads": {"n": [64]}}
    if shown_by == "a runner-up":
        micros = "V == 2 ? 3000 : V ? 100 : 1000"
    elif shown_by == "another workload's pick":
        micros = "V ? (n == 64 ? 2000 : 100) : 1000"
        options = {"variants": (0, 2), "workloads": {"n": [64, 128]}, "each": True}
    else:  # the others drop a tail, which no tuned size has
        micros, tail = "1000 * (1 + V)", "if (V < 2) n &= ~3;"
        options["db"] = tmp_path / "t.db"
    body = f'char text[9]; sprintf(text, "%d", {micros}); setenv("SCRIPTED_MICROS", text, 1);'

    result = tuned(
        body + tail + each("V == 2 && x[i] < 0 ? 0 : x[i]"),
        "#include <stdio.h>\n#include <stdlib.h>",
        arguments=lambda n: normal(n) | {"x": np.abs(normal(n)["x"]) + 1},
        reference=lambda x: np.maximum(x, 0),
        **options,
    )

    assert [pick.best for pick in result.picks or [result]] == [{"V": 2}] * len(options["workloads"]["n"])


def test_a_config_that_only_an_export_ships_is_refused_too(tuned):
    """The default is cheapest on n=64, so that is run first. V=2 wins there, and is not dropped as hopeless."""
    body = "if (V == (n == 64 ? 1 : 2)) for (volatile int wait = 0; wait < 50000; wait++);"
    body += "if (!V && n == 128) for (volatile int wait = 0; wait < 1000000; wait++);"
    body += each("V == 2 && x[i] < 0 ? 0 : 2 * x[i]")

    def arguments(n):
        return normal(n) | {"x": np.abs(normal(n)["x"]) + 1}

    result = tuned(body, variants=(0, 1, 2), arguments=arguments, workloads={"n": [64, 128]}, weights=[1, 100])

    assert result.best == {"V": 1}
    assert statuses(result, "V")[2] == "wrong"


def test_a_kernel_may_rely_on_sorted_inputs(tuned):
    body = "float top = x[V ? n - 1 : 0]; if (!V) for (int i = 0; i < n; i++) top = fmaxf(top, x[i]);" + each(
        "x[i] - top"
    )

    result = tuned(body, arguments=normal() | {"x": np.sort(normal()["x"])}, reference=lambda x: x - x.max())

    assert result.best == {"V": 1}


def test_the_reference_clears_a_pick_that_differs_from_a_wrong_default(tuned):
    body = CHEATS["remembers its answer"][0].replace("V != 1", "V")

    assert tuned(body).best == {"V": 1}


@pytest.mark.parametrize("reference", [lambda x: 2 * x, None], ids=["reference", "default"])
def test_a_pick_is_checked_on_the_sizes_of_check_on_and_never_timed_there(tuned, reference):
    body = "if (V == 1) n &= ~3; if (V == 2) for (volatile int wait = 0; wait < 30000; wait++);" + each("2 * x[i]")

    result = tuned(
        body, variants=(0, 1, 2), arguments=normal, reference=reference, workloads={"n": [64]}, check_on={"n": [63]}
    )

    assert (result.best, list(result.times)) == ({"V": 2}, ["n=64"])
    assert result.trials[1].detail.startswith("on n=63, 3 of 63 elements of y were never written")
    assert "on n=64, n=63; " in result.checked and "other seeds" in result.checked
    assert ("checked", result.checked) in _rows(result)


def test_configs_that_are_alike_only_on_the_timed_sizes_are_not_checked_as_one(tuned, tmp_path):
    def tuning(**options):
        body = "if (V == 2) n = N & ~3; else n = N;" + each("2 * x[i]")
        options |= {"flags": lambda n: [f"-DN={n}"], "arguments": normal, "workloads": {"n": [64]}}
        return tuned(body, variants=(0, 1, 2), db=tmp_path / "t.db", **options)

    assert tuning().ties == [{"V": 2}]
    result = tuning(check_on={"n": [63]})

    assert result.best == {"V": 1}
    assert result.trials[2].variant != result.trials[1].variant
    assert {"V": 2} not in Store(tmp_path / "t.db").jobs()[0].record().pick.validated


def test_a_size_on_which_the_baseline_fails_still_refuses_a_pick_that_fails_there_too(tuned):
    body = "if (V < 2) n &= ~3; if (V == 2) for (volatile int wait = 0; wait < 30000; wait++);" + each("2 * x[i]")
    sizes = {"workloads": {"n": [64]}, "check_on": {"n": [63]}}

    result = tuned(body, variants=(0, 1, 2), arguments=normal, reference=None, **sizes)

    assert (result.best, result.trials[1].status) == ({"V": 2}, "unwritten")
    assert any("its values were not compared on n=63" in warning for warning in result.warnings)


def test_a_stored_pick_is_warned_of_on_a_size_that_check_on_has_gained(tuned, tmp_path):
    job = {"arguments": normal, "reference": None, "workloads": {"n": [64]}, "db": tmp_path / "t.db"}
    body = "if (!V) n &= ~3;" + each("2 * x[i]")
    tuned(body, **job)

    result = tuned(body, check_on={"n": [63]}, **job)

    assert (result.best, result.measured) == ({"V": 1}, 0)
    assert any("its values were not compared on n=63" in warning for warning in result.warnings)


def test_a_pick_is_checked_on_other_seeds_and_timed_on_the_default_one(tuned):
    def arguments(seed=7):
        return normal(4096 if seed == 7 else 4095, seed)

    result = tuned("if (V) n &= ~3;" + each("2 * x[i]"), arguments=arguments)

    assert result.best == {"V": 0}
    assert result.trials[1].detail.startswith("on seed=8, ")


def test_an_axis_named_seed_stays_an_axis(tuned):
    result = tuned(each("2 * x[i]"), arguments=lambda seed: normal(seed=seed), workloads={"seed": [3, 4]})

    assert set(result.times) == {"seed=3", "seed=4"}
    assert "other seeds" not in result.checked


def test_check_on_must_name_an_axis(tuned):
    with pytest.raises(tt.InputError, match="check_on: size is not a workload axis"):
        tuned("", workloads={"n": [64]}, check_on={"size": [63]})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"compare": lambda actual, expected: None}, "compare accepts y"),
        ({"compare": lambda actual, expected: np.allclose(actual[:9], expected[:9])}, "garbage in its second half"),
        ({"tolerance": (0, 100)}, "The tolerance accepts y"),
        ({"arguments": lambda: normal(0)}, "every output is empty"),
    ],
)
def test_a_check_that_would_accept_a_corrupted_output_verifies_nothing(tuned, options, words):
    result = tuned(each("2 * x[i]"), **options)

    assert result.verified == "none"
    assert [warning for warning in result.warnings if words in warning]


def test_a_blind_check_is_found_though_memory_runs_short_once(tmp_path):
    once = written(tmp_path / "once", "")

    class Backend(CBackend):
        @contextmanager
        def open(self, device, case):
            def run_short():
                once.unlink()
                raise MemoryError

            with super().open(device, case) as runner:
                if once.exists() and case.workload.label == "n=64":
                    runner.blind_spots = run_short
                yield runner

    class Kernel(tt.CKernel):
        def backend(self, job, cases):
            return Backend(self, job, cases)

    def compare(actual, expected):
        return len(actual) == 64 or np.allclose(actual, expected)

    kernel = Kernel(KERNELS / "wait.c", "twice")

    result = tt.tune(doubling_job(kernel, {"MICROS": [1]}, workloads={"n": [64, 128]}, compare=compare))

    assert (once.exists(), result.verified) == (False, "none")


def test_a_relative_tolerance_that_lets_zeros_win_verifies_nothing(tuned):
    arguments = normal() | {"x": normal()["x"] / 100 + 1}

    result = tuned(each("V ? 0 : 2 * x[i]"), arguments=arguments, tolerance=0.9)

    assert (result.best, result.verified) == ({"V": 1}, "none")


def test_a_large_value_excuses_no_error_elsewhere(tuned):
    def reference(x):
        return np.where(np.arange(len(x)) % 2, -1e20, 2 * x)

    result = tuned(each("i % 2 ? -1e20f : V == 1 ? 2.01f * x[i] : 2 * x[i]"), variants=(0, 1, 2), reference=reference)

    assert statuses(result, "V") == {0: "ok", 1: "wrong", 2: "ok"}


def test_a_sum_that_cancels_passes_in_any_order_but_not_without_one_term(tuned):
    body = """
        for (int i = 0; i < n; i++) {
          y[i] = 0;
          for (int j = V == 2; j < 256; j++) y[i] += x[(i + (V ? 255 - j : j)) % n];
        }"""

    def reference(x):
        return sum(np.roll(x.astype(float), -j) for j in range(256))

    assert statuses(tuned(body, variants=(0, 1, 2), reference=reference), "V") == {0: "ok", 1: "ok", 2: "wrong"}


@pytest.mark.parametrize(
    ("head", "body", "flags"),
    [
        ("#include <fenv.h>", "if (V == 1) fesetround(FE_UPWARD);" + each("rintf(x[i]) - roundf(x[i]) + 2 * x[i]"), ()),
        ("#include <stdlib.h>", 'if (V == 1) setenv("Z", "", 1);' + each('V != 1 && getenv("Z") ? 0 : 2 * x[i]'), ()),
        (
            "#include <pthread.h>\n#include <unistd.h>\n"
            "void *spoil(void *y) { for (;; usleep(50)) *(volatile float *)y = 9; }",
            "pthread_t stray; if (V == 1) pthread_create(&stray, 0, spoil, y);" + each("2 * x[i]") + "usleep(500);",
            ["-pthread"],
        ),
    ],
    ids=["rounding", "environment", "thread"],
)
def test_a_variant_that_changes_the_process_fails_no_other(tuned, head, body, flags):
    found = statuses(tuned(body, head + "\nint tag = V;", range(4), flags=flags), "V")

    assert [found[0], found[2], found[3]] == ["ok"] * 3


@pytest.mark.parametrize("fastest", [0, 2])
def test_a_variant_that_makes_the_default_go_wrong_does_not_refute_it(tuned, fastest):
    """V=1 is right, and spoils the others only once it has met a negative input."""
    body = f'setenv("SCRIPTED_MICROS", V == {fastest} ? "100" : V == 1 ? "200" : "300", 1);'
    body += 'for (int i = 0; i < n; i++) if (V == 1 && x[i] < 0) setenv("Z", "", 1);'
    body += 'int spoilt = V != 1 && getenv("Z");' + each("spoilt && x[i] > 9 ? 0 : 2 * x[i]")

    result = tuned(body, "#include <stdlib.h>", range(3), arguments=positive)

    assert result.best == {"V": fastest}


def test_fast_math_and_a_number_of_threads_stay_with_their_variant(tuned, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    body = """
        volatile float tiny = 1e-38f;
        if (V == 1) omp_set_num_threads(1);
        int spoilt = V != 1 && (tiny / 4 == 0 || omp_get_max_threads() != 2);"""

    def flags(V):
        return ["-fopenmp", *["-ffast-math"] * (V == 1)]

    result = tuned(body + each("spoilt ? 0 : 2 * x[i]"), "#include <omp.h>\nint tag = V;", range(3), flags=flags)

    assert statuses(result, "V") == {0: "ok", 1: "ok", 2: "ok"}


def test_one_time_set_up_is_no_timeout(tuned):
    result = tuned("static int ready; if (V && !ready++) usleep(700000);" + each("2 * x[i]"), "#include <unistd.h>")

    assert (result.verdict, result.best) == ("faster", {"V": 1})


@pytest.mark.parametrize("mishap", ["raise(SIGKILL)", "sleep(5)", "raise(SIGSEGV)"])
def test_a_mishap_is_tried_again(tuned, tmp_path, mishap):
    once = written(tmp_path / "once", "")

    result = tuned(
        f'if (V && !unlink("{once}")) {mishap};' + each("2 * x[i]"), "#include <signal.h>\n#include <unistd.h>"
    )

    assert not once.exists()
    assert result.best == {"V": 1}


@pytest.mark.parametrize(("ending", "status"), [("", "ok"), ("raise(SIGSEGV);", "crashed")])
def test_a_second_try_in_a_fresh_process_has_time_for_set_up(tuned, tmp_path, ending, status):
    once = written(tmp_path / "once", "")
    first = f'if (V && !unlink("{once}")) raise(SIGSEGV);'
    second = f"static int ready; if (V && !ready++) {{ usleep(1200000); {ending} }}"

    result = tuned(first + second + each("2 * x[i]"), "#include <signal.h>\n#include <unistd.h>")

    assert statuses(result, "V") == {0: "ok", 1: status}


def test_a_stored_pick_that_has_become_wrong_is_tuned_again(tuned, tmp_path, monkeypatch):
    def run(gain):
        monkeypatch.setenv("GAIN", gain)
        return tuned(
            'float gain = V ? atof(getenv("GAIN")) : 2;' + each("gain * x[i]"),
            "#include <stdlib.h>",
            db=tmp_path / "t.db",
        )

    first, same, changed = map(run, "223")

    assert (first.best, same.best, same.measured, same.checked) == ({"V": 1}, {"V": 1}, 0, first.checked)
    assert changed.best == {"V": 0}
    assert "tuned again, as the stored pick (V=1) now fails its check" in changed.warnings[0]


def test_retry_failed_tries_the_stored_failures_again(tmp_path):
    broken = written(tmp_path / "broken", "")
    flags = ["-include", "unistd.h", f'-DEXTRA=if (MICROS == 1 && !access("{broken}", 0)) *y = 9']
    job = job_file(tmp_path, f"job = waiting_job([300, 1], flags={flags!r})")
    first = cli_json("tune", job, cwd=tmp_path)
    broken.unlink()

    retried = cli_json("tune", job, "--retry-failed", cwd=tmp_path)

    assert (first["best"], retried["best"], retried["measured"]) == ({"MICROS": 300}, {"MICROS": 1}, 1)


def test_a_rerun_that_reuses_nothing_says_why(tuned, tmp_path):
    def reason(body, **options):
        warnings = tuned(body, variants=[0], db=tmp_path / "t.db", **options).warnings
        return [warning for warning in warnings if "reused" in warning]  # a busy machine adds others

    assert reason(each("2 * x[i]")) == []
    assert reason(each("x[i] * 2")) == ["No stored trial was reused, as the source changed."]
    assert reason(each("x[i] * 2"), tolerance=1e-3) == [
        "No stored trial was reused, as the tolerance or compare changed."
    ]
    (unseeded,) = reason(each("x[i] * 2"), arguments=lambda: normal(seed=None), tolerance=1e-3)
    assert "as the inputs changed. The inputs are unseeded" in unseeded


def test_a_functions_new_tolerance_is_not_taken_for_new_code(tmp_path):
    def reason(gain, **options):
        job = tt.Job(tt.Function(lambda x: gain * x), arguments={"x": np.linspace(1, 2, 8)}, **options)
        return [each.partition(", as ")[2] for each in tt.tune(job, db=tmp_path / "t.db").warnings if "reused" in each]

    assert reason(2, tolerance=1e-2) == []
    assert reason(2, compare=np.allclose) == ["the tolerance or compare changed."]
    assert reason(3, tolerance=1e-2) == ["the source and the tolerance or compare changed."]


def test_workloads_that_do_not_fit_in_memory_together_take_turns(tuned, monkeypatch, tmp_path):
    monkeypatch.setattr("truetune.cases.cases.usable_bytes", lambda: 4 * 100_000)

    def arguments(n):
        with open(tmp_path / "made", "a") as made:
            print(n, file=made)
        return normal(n)

    body = each("V == 2 && n == 3011 ? 0 : 2 * x[i]")
    result = tuned(body, variants=(0, 1, 2), arguments=arguments, reference=None, workloads={"n": range(3000, 3012)})

    assert statuses(result, "V") == {0: "ok", 1: "ok", 2: "wrong"}
    assert len(result.times) == 12 < len((tmp_path / "made").read_text().split())
