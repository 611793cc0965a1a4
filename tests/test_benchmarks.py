"""What the benchmarks share, as far as it runs without a GPU."""

import ast
import subprocess
import sys
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name

import pytest
from jobs import EXAMPLES

from truetune.core.backend import Artifact
from truetune.engine.explore.preview import _Assumed

BENCHMARKS = EXAMPLES.parent / "benchmarks"
SCRIPTS = sorted(BENCHMARKS.rglob("*.py"))
NOT_IMPORTED = {"helion_quick.py", "triton_matmul.py"}  # the first needs Helion, and the second a GPU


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
    paths = [each.relative_to(BENCHMARKS).with_suffix("") for each in SCRIPTS if each.name not in NOT_IMPORTED]
    modules = [".".join(each.parts).removesuffix(".__init__") for each in paths]
    code = f"import gc; gc.disable(); import {', '.join(modules)}; gc.freeze()"  # collecting would take seconds

    done = subprocess.run([sys.executable, "-c", code], cwd=BENCHMARKS, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr


def test_building_many_cuda_configs_leaves_the_working_folder_as_it_was(monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.syspath_prepend(BENCHMARKS)
    import harness

    monkeypatch.setattr(harness, "LocalCluster", lambda: _Assumed("sm_90"))
    problem, before = harness.problem_of(EXAMPLES / "gemm/large.py"), Path.cwd()

    builds = harness.compiled(problem, islice(problem.job.space, 6))

    assert [type(each) for each in builds.values()] == [Artifact] * 6
    assert Path.cwd() == before
