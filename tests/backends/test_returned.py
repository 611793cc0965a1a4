"""What a C or C++ function returns is an output."""

import numpy as np
import pytest
from jobs import doubled, doubling, first_is_default, statuses

import truetune as tt

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]
X = doubling()["x"]
DOT = """
    float k(const float *x, int n) {
      float sum = 0;
      for (int i = V == 2; i < n; i++) sum += x[V == 1 ? n - 1 - i : i];
      return sum;
    }"""


def tuned(source, variants=(0, 1, 2), language="c", flags=(), space=None, **options):
    kernel = tt.CKernel(lambda: source, "k", language=language, flags=flags)
    given = {"arguments": doubling, "reference": doubled} | options
    return tt.tune(tt.Job(kernel, space or first_is_default({"V": list(variants)}), **given), jobs=1)


def returning(kind, value, before=""):
    return f"""
        {before}
        int tag = V;
        {kind} k(float *y, const float *x, int n) {{
          for (int i = 0; i < n; i++) y[i] = 2 * x[i];
          return {value};
        }}"""


@pytest.mark.parametrize(
    ("language", "kind", "value", "before"),
    [
        ("c", "float", "x[3] * (V == 2 ? 1.01f : 1 + V * 1e-6f)", ""),
        ("c", "long double", "x[3] * (V == 2 ? 1 + 1e-9L : 1 + V * 1e-14L)", ""),
        ("c", "real", "V == 2", "typedef signed char real;"),
        ("c", "unsigned long long", "~0ull - (V == 2)", ""),
        ("c", "wide", "(wide)(V == 2) << 70 | 5", "__extension__ typedef __int128 wide;"),
        ("c", "_Bool", "V != 2", ""),
        ("c", "float _Complex", "x[0] + V / 2 * I", "#include <complex.h>"),
        ("c", "const float *", "x + 3 + V / 2", ""),
        ("c++", "Status", "V == 2 ? Status::bad : Status::good", "enum class Status { good, bad };"),
        ("c++", "auto", "x[0] + V / 2", ""),
        ("c++", "const float &", "x[V / 2]", ""),
        ("c++", "std::complex<double>", "{x[0], V / 2}", "#include <complex>"),
        ("c++", "float *", "V == 2 ? nullptr : y", ""),
    ],
)
def test_a_wrong_value_of_any_scalar_type_is_found(language, kind, value, before):
    result = tuned(returning(kind, value, before), language=language, flags=STRICT)

    assert statuses(result, "V") == {0: "ok", 1: "ok", 2: "wrong"}, result.trials
    assert result.verified == "default"
    assert "the returned value differs" in result.trials[2].detail


@pytest.mark.parametrize("language", ["c", "c++"])
def test_a_void_that_a_macro_hides_returns_nothing(language):
    source = "#define KERNEL void\nKERNEL k(float *y, const float *x, int n) { while (n--) y[n] = 2 * x[n] + V; }"

    result = tuned(source, (0, 1), language, STRICT)

    assert (statuses(result, "V"), result.verified) == ({0: "ok", 1: "wrong"}, "reference")


def test_a_parameter_may_choose_the_type():
    result = tuned(returning("V", "x[0]").replace("int tag = V;", ""), ["float", "double", "int"])

    assert statuses(result, "V") == {"float": "ok", "double": "ok", "int": "wrong"}


def test_a_value_that_is_right_only_on_the_timed_sizes_is_found():
    source = returning("int", "V ? n / 64 * 64 : (usleep(5000), n)", "#include <unistd.h>")

    result = tuned(source, (0, 1), workloads={"n": [1024]}, check_on={"n": [1000]})

    assert result.best == {"V": 0}


@pytest.mark.parametrize(
    "value",
    [
        "(end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec) + V * 1e9",
        # In steps of 20 ms, so short a call takes no time at all, again and again.
        "(int)((end.tv_sec - start.tv_sec) * 50 + (end.tv_nsec - start.tv_nsec) / 2e7) + V",
    ],
    ids=["fine", "coarse"],
)
def test_a_function_that_returns_its_own_time_is_held_to_its_arrays_alone(value):
    source = f"""
        #include <time.h>
        double k(float *y, const float *x, int n) {{
          struct timespec start, end;
          clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
          for (int again = 0; again < 500; again++)
            for (volatile int i = 0; i < n; i++) y[i] = (V == 2 ? 3 : 2) * x[i];
          clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
          return {value};
        }}"""

    result = tuned(source, space=tt.Space({"V": [0, 1, 2]}), tolerance=0.2)

    assert (statuses(result, "V"), result.verified) == ({0: "ok", 1: "ok", 2: "wrong"}, "reference")


def test_reading_a_clock_does_not_excuse_a_wrong_value():
    source = returning("float", "clock() < 0 ? 0 : x[V / 2]", "#include <time.h>")

    assert statuses(tuned(source), "V") == {0: "ok", 1: "ok", 2: "wrong"}


def test_only_the_baselines_value_may_vary():
    source = returning("int", "V ? calls++ : 0", "static int calls;")

    assert statuses(tuned(source, (0, 1)), "V") == {0: "ok", 1: "unstable"}
    result = tuned(source, (1, 0))
    assert statuses(result, "V") == {0: "ok", 1: "ok"}
    assert any("varies from call to call" in each for each in result.warnings)


@pytest.mark.parametrize("reference", [None, lambda x: x.sum(), lambda x: {"return": float(x.sum())}])
def test_the_value_may_be_the_only_output(reference):
    result = tuned(DOT, arguments={"x": X, "n": X.size}, reference=reference)

    assert statuses(result, "V") == {0: "ok", 1: "ok", 2: "wrong"}
    assert result.verified == ("reference" if reference else "default")


def test_a_reference_overrules_the_defaults_value():
    result = tuned(DOT, (2, 0), arguments={"x": X, "n": X.size}, reference=lambda x: x.sum())

    assert statuses(result, "V") == {2: "wrong", 0: "ok"}


@pytest.mark.parametrize("right", [2.5, 2 + 1j])
def test_the_reference_is_not_cut_down_to_the_type_that_is_returned(right):
    source = f"V k(int n) {{ return {right.real} + n * {right.imag}i; }}"

    result = tuned(source, ("int", "float _Complex"), arguments={"n": 1}, reference=lambda: right)

    assert [each.status for each in result.trials] == ["wrong", "ok"]


@pytest.mark.parametrize("options", [{"tolerance": 0.01}, {"tolerance": {"return": 0.01}}])
def test_the_jobs_tolerance_covers_the_value(options):
    result = tuned(returning("float", "x[0] * (1 + V * V * V * 0.005f)"), **options)

    assert statuses(result, "V") == {0: "ok", 1: "ok", 2: "wrong"}


def test_a_comparison_that_is_written_for_the_arrays_still_works():
    result = tuned(returning("float", "x[V / 2]"), compare=lambda got, want: np.allclose(got[1:], want[1:]))

    assert statuses(result, "V") == {0: "ok", 1: "ok", 2: "wrong"}


@pytest.mark.parametrize("language", ["c", "c++"])
def test_a_struct_is_not_said_to_be_verified(language):
    source = returning("struct pair", "found", "struct pair { float a; int b; } found = {1, V};")

    result = tuned(source, (0,), language, STRICT)

    assert (statuses(result, "V"), result.verified) == ({0: "ok"}, "none")


def test_a_status_alone_verifies_nothing():
    result = tuned("int k(int n) { return n < V; }", (0, 1), arguments={"n": 5}, reference=None)

    assert result.verified == "none"


def test_a_reference_for_a_value_that_is_not_returned_is_refused():
    with pytest.raises(tt.InputError, match="returns none"):
        tuned("void k(const float *x, int n) {}", (0,), arguments={"x": X, "n": 1}, reference=lambda x: x.sum())


def test_a_function_in_the_oldest_c_is_tuned():
    result = tuned(
        "int k(int n) { return n + V / 2; }", flags=["-std=c89", *STRICT], arguments={"n": 5}, reference=None
    )

    assert statuses(result, "V") == {0: "ok", 1: "ok", 2: "wrong"}


def test_arguments_that_do_not_fit_are_still_refused():
    with pytest.raises(tt.InputError, match="cannot be called with the job's arguments"):
        tuned("#define TAKES int n, int m\nint k(TAKES) { return n + m + V; }", arguments={"n": 5}, reference=None)
