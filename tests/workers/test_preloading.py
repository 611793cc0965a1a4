"""What the command line imports ahead, in the server and in its own process."""

import os
import subprocess
import sys

import pytest
from jobs import written

from truetune.cli import preloading
from truetune.integrations.compare.forms import imports_for
from truetune.integrations.compare.task import CompareSetup


@pytest.mark.parametrize(
    ("start", "frameworks"),
    [
        ('"""A job."""\nimport os, torch\nfrom triton.language import dot\nimport jax', ["torch", "triton"]),
        ("import torch\nos.environ['TRITON_INTERPRET'] = '1'\nimport triton", ["torch"]),
        ("import mine\nimport os, torch.nn\nimport triton", ["torch"]),
        ("import torchgen  # import torch", []),
        ("import triton(", []),
    ],
)
def test_the_server_starts_on_the_frameworks_that_a_file_names(tmp_path, monkeypatch, start, frameworks):
    written(tmp_path / "mine.py", "")
    asked = []
    monkeypatch.setattr(preloading, "start_server", lambda names: asked.append([e for e in names if "." not in e]))

    preloading.start_server_for_job(written(tmp_path / "job.py", f"{start}\ntt.Function(f)"))
    preloading.start_server_for_job(written(tmp_path / "job.py", f"{start}\ntt.CKernel(f)"))
    preloading.start_server(imports_for(CompareSetup(str(tmp_path / "mine.py")), [str(tmp_path / "job.py")]))

    assert asked == [frameworks, [], frameworks]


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
