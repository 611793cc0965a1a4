"""Workers that start before their job is known."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
from jobs import written

from truetune.cli.jobfile import frameworks_of
from truetune.workers import early
from truetune.workers.process import ProcessWorker


def test_an_early_worker_has_its_imports_and_follows_what_changed_since(tmp_path, monkeypatch):
    def surroundings(_):
        return "wave" in sys.modules, os.environ.get("SET"), os.environ.get("UNSET"), os.getcwd(), sys.path[0]

    monkeypatch.setenv("UNSET", "1")
    with early.started_early(["wave", "no_such_module"], [({}, 0), ({}, 5)]):
        unclaimed = early._waiting[1]._process
        monkeypatch.setenv("SET", "2")
        monkeypatch.delenv("UNSET")
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        with closing(ProcessWorker(None)) as first, closing(ProcessWorker(None)) as second:
            found = [each.submit(surroundings).result() for each in (first, second)]

    assert found == [(imported, "2", None, str(tmp_path), str(tmp_path)) for imported in (True, False)]
    assert unclaimed.poll() is not None


@pytest.mark.parametrize(
    ("start", "frameworks"),
    [
        ('"""A job."""\nimport os, torch\nfrom triton.language import dot\nimport jax', ["torch", "triton"]),
        ("import torch\nos.environ['TRITON_INTERPRET'] = '1'\nimport triton", ["torch"]),
        ("import mine\nimport torch", []),
        ("import torch(", []),
    ],
)
def test_only_what_is_imported_before_the_users_code_is_imported_early(tmp_path, start, frameworks):
    written(tmp_path / "mine.py", "")

    assert frameworks_of(written(tmp_path / "job.py", f"{start}\ntt.Function(f)")) == frameworks
    assert frameworks_of(written(tmp_path / "job.py", f"{start}\ntt.CKernel(f)")) == []


def test_frameworks_are_imported_in_the_files_order_and_the_collector_still_frees_the_jobs_garbage(tmp_path):
    written(tmp_path / "site/before.py", "print('before')")
    written(tmp_path / "site/cupy.py", "import gc\nprint('framework', gc.isenabled())")
    written(tmp_path / "site/after.py", "import gc\nprint('after', gc.isenabled(), gc.get_freeze_count() > 0)")
    body = "def cycle(): pass\ncycle.me, alive = cycle, weakref.ref(cycle)\ndel cycle\ngc.collect()\nprint(alive())"
    job = written(tmp_path / "job.py", f"import gc, weakref, before, cupy, after\n{body}")

    paths = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    command = [sys.executable, "-m", "truetune", "tune", job, "--dry-run"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)

    assert done.stderr.decode().splitlines()[:4] == ["before", "framework False", "after True True", "None"]


def test_an_opencl_jobs_workers_load_its_driver_early(tmp_path):
    pytest.importorskip("pyopencl")
    modules = frameworks_of(written(tmp_path / "job.py", "import torch\ntt.OpenCLKernel(f)"))

    with early.started_early(modules, [({}, 0)]), closing(ProcessWorker(None)) as worker:
        assert worker.submit(lambda _: ["pyopencl" in sys.modules, "torch" in sys.modules]).result() == [True, False]
