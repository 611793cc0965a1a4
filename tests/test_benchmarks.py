"""What the benchmarks share, as far as it runs without a GPU."""

import ast
import re
import subprocess
import sys
from importlib import import_module
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name

import pytest
from jobs import EXAMPLES
from processes import is_running, wait_until

from truetune.core.backend import Artifact
from truetune.engine.explore.preview import _Assumed

BENCHMARKS = EXAMPLES.parent / "benchmarks"
SCRIPTS = sorted(BENCHMARKS.rglob("*.py"))
WAITS = """
import subprocess, sys, tempfile, time
print(subprocess.Popen(["sleep", "60"]).pid, tempfile.mkdtemp())
time.sleep(60)
"""


@pytest.fixture
def headline(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("headline")


def names_from_truetune(tree):
    """Yield the dotted name of all that a script imports from truetune or takes from `tt`, in its functions too."""
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (each.name for each in node.names if each.name.partition(".")[0] == "truetune")
            case ast.ImportFrom(module=str(module)) if module.partition(".")[0] == "truetune":
                yield from (f"{module}.{each.name}" for each in node.names)
            case ast.Attribute(value=ast.Name(id="tt")):
                yield f"truetune.{node.attr}"


def test_every_script_compiles_and_finds_the_names_that_it_takes_from_truetune():
    pytest.importorskip("torch"), pytest.importorskip("triton")
    missing = []

    for script in SCRIPTS:
        compile(tree := ast.parse(script.read_text(), script), script, "exec")
        for name in set(names_from_truetune(tree)):
            try:
                resolve_name(name)
            except (AttributeError, ImportError) as error:
                missing.append(f"{script.relative_to(BENCHMARKS)}: {name}: {error}")

    assert SCRIPTS and not missing


def test_every_script_can_be_imported():
    pytest.importorskip("torch"), pytest.importorskip("triton")
    paths = [each.relative_to(BENCHMARKS).with_suffix("") for each in SCRIPTS]
    modules = [".".join(each.parts).removesuffix(".__init__") for each in paths]
    code = f"import gc; gc.disable(); import {', '.join(modules)}; gc.freeze()"  # collecting would take seconds

    done = subprocess.run([sys.executable, "-c", code], cwd=BENCHMARKS, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr


def test_the_page_names_every_script_and_only_those():
    named = set(re.findall(r"`(?:\w+=\w+ )?(\w+\.py)", (BENCHMARKS / "README.md").read_text()))

    assert named == {each.name for each in BENCHMARKS.glob("*.py")}


def test_the_headline_runs_scripts_that_exist_and_ends_within_nine_minutes(headline):
    assert all((BENCHMARKS / step.command[0]).is_file() for step in headline.STEPS)
    assert sum(step.limit_s for step in headline.STEPS) < 9 * 60


def test_the_headline_goes_on_after_a_step_fails_and_shows_why(headline, tmp_path, capsys):
    (fails := tmp_path / "fails.py").write_text("raise SystemExit('no peer')")
    (works := tmp_path / "works.py").write_text("import os, sys; print(sys.argv[1], os.environ['EVERY'])")
    first = headline.Step("first", "", (fails,), 60)
    second = headline.Step("second", "", (works, "one in"), 60, (("EVERY", "12"),))

    assert not headline.run_all([first, second])

    assert re.search(r"(?s)no peer.*one in 12.*first [^\n]*failed\nsecond [^\n]*finished", capsys.readouterr().out)
    assert headline.run_all([second])


def test_a_step_that_is_stopped_at_its_limit_keeps_its_output_and_leaves_nothing(headline, tmp_path):
    (script := tmp_path / "waits.py").write_text(WAITS)

    attempts = (headline.run(headline.Step("waits", "", (script,), limit_s)) for limit_s in (0.3, 3, 30))
    ended = next(each for each in attempts if each.printed.endswith("\n"))  # a busy machine is slow to start it

    child, folder = ended.printed.split()
    assert headline.outcome_of(ended) == "stopped at its limit"
    assert not Path(folder).exists()
    wait_until(lambda: not is_running(child), 20)


def test_building_many_cuda_configs_leaves_the_working_folder_as_it_was(monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness import launches

    monkeypatch.setattr(launches, "LocalCluster", lambda: _Assumed("sm_90"))
    problem, before = launches.problem_of(EXAMPLES / "gemm/large.py"), Path.cwd()

    builds = launches.compiled(problem, islice(problem.job.space, 6))

    assert [type(each) for each in builds.values()] == [Artifact] * 6
    assert Path.cwd() == before
