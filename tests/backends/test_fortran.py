"""Fortran procedures in a CKernel."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest
from jobs import first_is_default, job_file, statuses, written
from processes import wait_until

import truetune as tt

pytestmark = pytest.mark.skipif(not shutil.which("gfortran"), reason="needs gfortran")

# y(i, j) = a x(i, j) + i. The index shows whether Fortran sees the axes as NumPy does.
BODY = """
  integer :: i, j
#if MODE == 1
  this is no Fortran
#endif
  !$omp parallel do private(i)
  do j = 1, size(x, 2) - merge(1, 0, MODE == 2)
    do i = 1, n
      y(i, j) = a * x(i, j) + i
    end do
  end do
"""
EXPLICIT = "real(8), intent(out) :: y(n, 3)\n real(8), intent(in) :: x(n, 3)"
ASSUMED = "real(8), intent(out) :: y(:, :)\n real(8), intent(in) :: x(:, :)"
BY_REFERENCE, BY_VALUE = "integer :: n\n real(4) :: a", "integer(8), value :: n\n real(8), value :: a"


def procedure(scalars=BY_REFERENCE, arrays=EXPLICIT, suffix=""):
    return f"subroutine Scale(y, x, a, n) {suffix}\n {scalars}\n {arrays}\n{BODY}end subroutine\n"


def job(path, name="scale", modes=(0,), flags=(), **changed):
    x = np.asfortranarray(np.random.default_rng(0).random((50, 3)))
    return tt.Job(
        tt.CKernel(path, name, flags=flags),
        first_is_default({"MODE": list(modes)}),
        arguments={"y": tt.Out(np.empty_like(x)), "x": x, "a": 0.5, "n": 50} | changed,
        reference=lambda x: {"y": 0.5 * x + np.arange(1, 51)[:, None]},
    )


def test_a_plain_subroutine_takes_scalars_by_reference_and_arrays_by_column(tmp_path):
    result = tt.tune(job(written(tmp_path / "k.f90", procedure()), modes=(0, 1, 2), flags=["-fopenmp"]))

    assert statuses(result, "MODE") == {0: "ok", 1: "build_failed", 2: "unwritten"}
    assert "k.f90:9" in result.trials[1].detail
    assert result.verified == "reference"


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (f"module m\ncontains\n{procedure(arrays=ASSUMED)}end module", "m::SCALE"),
        (procedure(BY_VALUE, ASSUMED, 'bind(C, name="Bound")'), "Bound"),
    ],
    ids=["module", "bind(C)"],
)
def test_arrays_of_assumed_shape_are_described_in_either_convention(source, name):
    assert statuses(tt.tune(job(lambda: source, name)), "MODE") == {0: "ok"}


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"name": "scalf"}, "no procedure named scalf. Did you mean scale"),
        (
            {"x": np.ones((50, 3), np.float32)},
            r"takes x as REAL\(8\) of rank 2, but the argument x is an array of float32",
        ),
        ({"n": 0.5}, "the argument n is a float"),
        ({"more": 1}, "takes 4 arguments"),
    ],
)
def test_arguments_that_it_would_misread_are_refused(tmp_path, changed, message):
    with pytest.raises(tt.InputError, match=message):
        tt.tune(job(written(tmp_path / "k.f90", procedure()), **changed))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere a long double has quadruple precision")
def test_a_long_double_is_not_taken_for_quadruple_precision():
    source = procedure(arrays=EXPLICIT.replace("real(8), intent(in)", "real(16), intent(in)"))

    with pytest.raises(tt.InputError, match=r"takes x as REAL\(16\) .* is an array of float128"):
        tt.tune(job(lambda: source, x=np.ones((50, 3), np.longdouble, order="F")))


def test_a_tuner_that_is_killed_while_it_reads_the_interface_leaves_no_folder(tmp_path):
    written(tmp_path / "f.f90", "subroutine f(y)\n real :: y(1)\n y = A\nend")
    killer = '#!/bin/sh\ncase "$*" in *-fdump-fortran-original*) kill -9 $PPID; exit;; esac\nexec gfortran "$@"\n'
    written(tmp_path / "fc", killer).chmod(0o755)
    body = """
        kernel = tt.CKernel("f.f90", "f", compiler="./fc")
        job = tt.Job(kernel, tt.Space({"A": [1]}), arguments={"y": tt.Out(np.zeros(1, "f4"))})
    """
    command = [sys.executable, "-m", "truetune", "tune", job_file(tmp_path, body)]
    (temporary := tmp_path / "tmp").mkdir()

    assert subprocess.run(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary)}).returncode == -9

    wait_until(lambda: not any(temporary.iterdir()), limit_s=10)


@pytest.mark.parametrize(
    ("line", "mentioned"),
    [
        ("if ('a' // 'b' == 'ab') y(1) = MODE", True),
        ("! it's built from src/*\ny(1) = MODE\n! and */lib", True),
        ("if ('!' /= \"!\") y(1) = MODE", True),
        ("!$omp parallel num_threads(MODE)\n!$omp end parallel", True),
        ("#if !defined(A) && \\\n !MODE\n#endif", True),
        ("y(1) = 0 ! MODE is gone", False),
    ],
)
def test_comments_are_told_from_code_by_fortrans_rules(tmp_path, line, mentioned):
    source = written(tmp_path / "k.f90", f"subroutine scale(y, x, a, n)\nreal(8) :: y(*), x(*)\n{line}\nend\n")
    warnings = tt.tune(job(source, modes=(1,))).warnings

    assert any("never mentions the parameter MODE" in each for each in warnings) != mentioned


def test_an_include_between_comments_that_c_would_join_is_built_in(tmp_path):
    written(tmp_path / "body.h", BODY)
    source = procedure().replace(BODY, '! it\'s built from src/*\n#include "body.h"\n! and */lib\n')

    assert statuses(tt.tune(job(written(tmp_path / "k.f90", source))), "MODE") == {0: "ok"}


def test_an_overriding_define_between_comments_that_c_would_join_is_warned_of(tmp_path):
    source = written(tmp_path / "k.f90", "! from src/*\n#define MODE 0\n! and */lib\n" + procedure())

    assert any("has its own #define MODE" in each for each in tt.tune(job(source, modes=(0,))).warnings)


def function_job(heading, value):
    source = f"""
        {heading}
          real(8) :: y(50, 3), x(50, 3)
          real :: a
          integer :: n, i
          integer(8) :: start, finish
          call system_clock(start)
          y = a * x + spread([(i, i = 1, n)], 2, 3)
          call system_clock(finish)
          {value}
        end function
    """
    return job(lambda: source, modes=(0, 1, 2))


@pytest.mark.parametrize(
    ("heading", "value"),
    [
        ("function scale(y, x, a, n)", "scale = sum(x(MODE / 2 + 1:, :))"),
        ("real(8) function scale(y, x, a, n) result(r)", "r = sum(x) + MODE * 1d-14 + (MODE / 2) * 1d-6"),
        ("real(16) function scale(y, x, a, n)", "scale = sum(x) + MODE / 2"),
        ("integer(2) function scale(y, x, a, n) bind(C)", "scale = -n + MODE / 2"),
        ("logical function scale(y, x, a, n)", "scale = MODE < 2"),
        ("complex function scale(y, x, a, n)", "scale = cmplx(x(1, 1), MODE / 2)"),
        ("complex(8) function scale(y, x, a, n)", "scale = cmplx(x(1, 1), MODE / 2)"),
    ],
)
def test_a_functions_value_is_an_output(heading, value):
    assert statuses(tt.tune(function_job(heading, value)), "MODE") == {0: "ok", 1: "ok", 2: "wrong"}


def test_a_function_that_returns_its_own_time_is_tuned():
    result = tt.tune(function_job("real function scale(y, x, a, n)", "scale = (finish - start) * 1e-6 + MODE"))

    assert (statuses(result, "MODE"), result.verified) == ({0: "ok", 1: "ok", 2: "ok"}, "reference")
