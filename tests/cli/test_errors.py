"""Odd input works or is refused in plain words, and never ends in a traceback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import KERNELS, cli, cli_json, command, doubling_job, job_file, waiting_job, written
from stores import run

import truetune as tt
from truetune.core.paths import cache_folder

WAIT = KERNELS / "wait.c"
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import truetune as tt\n"


def tune(values=(1,), **kernel):
    return tt.tune(doubling_job(tt.CKernel(WAIT, "twice", **kernel), {"MICROS": values}))


@pytest.mark.parametrize(
    ("said", "call"),
    [
        ("compiler must be a command", lambda: tune(compiler=" ")),
        ("compiler must be a command", lambda: tune(compiler="cc '")),
        ("compiler must be a command", lambda: tune(compiler=["cc"])),
        ("a path in include must be", lambda: tune(include=None)),
        ("the include folder .* does not exist", lambda: tune(include="x" * 5000)),
        ("flags cannot hold a NUL", lambda: tune(flags=["-O\0"])),
        ("missing cannot be read", lambda: tune(flags=["@missing"])),
        ("the parameter MICROS has the value", lambda: tune(values=[1, "2\0"])),
        ("name must be a string", lambda: tt.CKernel(WAIT, None)),
        ("not a unit of time", lambda: tt.Command("true", unit=["s"])),
        ("output must be a string", lambda: tt.Command("true", output=True)),
        ("a path in sources must be", lambda: tt.Command("true", sources=None)),
        ("xxx cannot be used", lambda: tt.tune(waiting_job([1]), db="x" * 5000)),
        ("db must be", lambda: tt.tune(waiting_job([1]), db=True)),
        ("progress must be a function", lambda: tt.tune(waiting_job([1]), progress=True)),
        ("returns y as complex64", lambda: tt.tune(waiting_job([1], reference=lambda x: 2 * x + 1j))),
    ],
)
def test_an_odd_argument_is_refused_by_name(said, call):
    with pytest.raises(tt.InputError, match=said):
        call()


def test_a_blank_CC_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("CC", " ")

    with pytest.raises(tt.InputError, match="CC must be a command"):
        tune()


def test_a_user_with_no_home_is_told_how_to_name_a_cache(monkeypatch):
    for name in ("TRUETUNE_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(Path, "home", lambda: Path("~no such user").expanduser())

    with pytest.raises(tt.InputError, match="Set TRUETUNE_CACHE_DIR"):
        cache_folder()


def test_a_huge_time_limit_is_no_limit():
    job = waiting_job([1], workloads={"shape": [[1, 2]]})  # an axis's value need not be hashable

    assert tt.tune(job, trial_timeout=1e12, time_limit=1e300).best == {"MICROS": 1}


def without_torch(code):
    return subprocess.run([sys.executable, "-c", WITHOUT_TORCH + code], capture_output=True, text=True)


def test_the_package_can_be_inspected_without_torch():
    done = without_torch("help(tt); print(hasattr(tt, 'autotune'), hasattr(tt, 'tune'))")

    assert done.stdout.endswith("False True\n"), done.stderr


@pytest.mark.parametrize("use", ["tt.autotune", "from truetune import autotune"])
def test_a_name_that_needs_torch_says_what_to_install(use):
    done = without_torch(f"try: {use}\nexcept tt.InputError as error: print(error)")

    assert "Install truetune[triton]" in done.stdout


@pytest.mark.parametrize("function", ["reference=lambda x: sys.exit(0)", "arguments=lambda: sys.exit(0)"])
def test_a_function_that_exits_does_not_pass_for_a_tuning(tmp_path, function):
    done = cli("tune", job_file(tmp_path, f"job = waiting_job([1], {function})"), cwd=tmp_path)

    assert (done.returncode, "line 4" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


@pytest.mark.parametrize(("name", "neighbour"), [("select", "notes"), ("numpy", "notes"), ("job", "random")])
def test_a_file_named_like_a_module_hides_nothing(tmp_path, name, neighbour):
    folder = tmp_path / "project"
    written(folder / "sizes.py", "MICROS = [1]")
    written(folder / f"{neighbour}.py", "raise ValueError")
    job = job_file(folder, "import sizes\njob = waiting_job(sizes.MICROS)").rename(folder / f"{name}.py")

    assert cli_json("tune", job, cwd=tmp_path)["best"] == {"MICROS": 1}


def test_a_job_file_may_take_its_own_folder_off_the_import_path(tmp_path):
    code = "import os, sys\nsys.path.remove(os.path.dirname(__file__))\nraise ValueError('mine')"

    done = run("tune", written(tmp_path / "job.py", code), "--dry-run")

    assert done.exit_code == 2 and "line 3: ValueError: mine" in done.stderr


@pytest.mark.parametrize("closing", [">&-", "<&- >&- 2>&-"])
def test_a_command_does_its_work_with_its_streams_closed(tmp_path, closing):
    job = job_file(tmp_path, "print('loaded')\njob = waiting_job([1])")

    done = subprocess.run(["sh", "-c", f'"$@" {closing}', "sh", *command("tune", job)], cwd=tmp_path)

    assert done.returncode == 0
    assert json.loads(run("analyze", tmp_path / "truetune.db", "--json").stdout)["best"] == {"MICROS": 1}
