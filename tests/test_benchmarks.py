"""What the benchmarks share, as far as it runs without a GPU."""

from itertools import islice
from pathlib import Path

import pytest
from jobs import EXAMPLES

from truetune.core.backend import Artifact
from truetune.engine.explore.preview import _Assumed


def test_building_many_cuda_configs_leaves_the_working_folder_as_it_was(monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.syspath_prepend(EXAMPLES.parent / "benchmarks")
    import harness

    monkeypatch.setattr(harness, "LocalCluster", lambda: _Assumed("sm_90"))
    problem, before = harness.problem_of(EXAMPLES / "gemm/large.py"), Path.cwd()

    builds = harness.compiled(problem, islice(problem.job.space, 6))

    assert [type(each) for each in builds.values()] == [Artifact] * 6
    assert Path.cwd() == before
