"""Workers run the job's own file."""

import sys
import textwrap
from contextlib import closing

import pytest
from jobs import cli, cli_json, written

from truetune.workers import users_file

START = """
import os, threading
from pathlib import Path
import numpy as np
import truetune as tt
def arguments(seed): return {"x": np.random.default_rng(seed).random(64)}
def job_of(op, reference):
    return tt.Job(tt.Function(op), tt.Space({"V": [0, 1]}, default={"V": 0}), arguments=arguments, reference=reference)
"""


def file_of(folder, body, name="job.py"):
    return written(folder / name, START + textwrap.dedent(body))


def assert_verified(folder, body):
    result = cli_json("tune", file_of(folder, body), cwd=folder)
    assert (result["verified"], [each["status"] for each in result["trials"]]) == ("reference", ["ok", "ok"])


def test_a_patch_at_the_top_is_in_force_and_what_the_top_prints_is_shown_once(tmp_path):
    body = """
        print("the top has run")
        plain = np.sin
        np.sin = lambda x: 2 * plain(x)
        job = job_of(lambda x, V: np.sin(x), lambda x: 2 * np.cos(np.pi / 2 - x))
        """

    done = cli("tune", file_of(tmp_path, body), cwd=tmp_path)

    assert (done.returncode, (done.stdout + done.stderr).count("the top has run")) == (0, 1), done.stderr


def test_each_worker_runs_the_file_once(tmp_path):
    body = """
        with open("runs", "a") as file: print(os.getpid(), file=file)
        job = job_of(lambda x, V: x + x, lambda x: 2 * x)
        """

    assert_verified(tmp_path, body)

    runs = (tmp_path / "runs").read_text().split()
    assert len(runs) == len(set(runs)) > 1


def test_functions_may_hold_what_cannot_be_pickled_beside_unseeded_values(tmp_path):
    body = """
        import random
        lock, w = threading.Lock(), np.random.default_rng().random(64) + np.random.rand(64) + random.random()
        def op(x, V):
            with lock: return x * w
        job = job_of(op, lambda x: w * x)
        """

    assert_verified(tmp_path, body)


def test_values_that_differ_in_each_run_are_those_of_the_first_run_everywhere(tmp_path):
    body = """
        w = os.getpid()
        if not Path("first").exists(): Path("first").write_text(str(w))
        np.scaled = lambda x: w * x
        def make(gain): return lambda x, V: np.scaled(x) * gain * w
        job = job_of(make(w), lambda x: x * float(Path("first").read_text()) ** 3)
        """

    assert_verified(tmp_path, body)


@pytest.mark.parametrize("gain", ["2", "os.getpid()"])
def test_an_argument_is_of_the_class_that_the_function_sees(tmp_path, gain):
    body = f"""
        from dataclasses import dataclass
        gain = {gain}
        @dataclass
        class Pair:
            x: np.ndarray
        def arguments(): return {{"pair": Pair(np.random.default_rng().random(64))}}
        def op(pair, V):
            assert isinstance(pair, Pair)
            return gain * pair.x
        job = job_of(op, lambda pair: pair.x * gain)
        """

    assert_verified(tmp_path, body)


@pytest.mark.parametrize(
    ("top", "said"),
    [
        ("w = os.getpid()", "other values each time that it runs"),
        ("w = 2; os.mkdir('once')", "job.py failed in a worker: FileExistsError"),
    ],
)
def test_a_top_that_no_worker_can_repeat_is_explained(tmp_path, top, said):
    body = f"""
        lock = threading.Lock(); {top}
        def op(x, V):
            with lock: return x * w
        job = job_of(op, lambda x: w * x)
        """

    done = cli("tune", file_of(tmp_path, body), cwd=tmp_path)

    assert (done.returncode, said in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


def test_an_edit_during_a_run_reaches_only_the_next_run(tmp_path):
    written(tmp_path / "early.py", "GAIN = 2"), written(tmp_path / "late.py", "GAIN = 3")
    body = """
        import early
        def op(x, V):
            import late
            for name in "job.py", "early.py", "late.py": Path(name).write_text("raise ValueError('edited')")
            return x * early.GAIN * late.GAIN
        job = job_of(op, lambda x: 6 * x)
        """

    assert_verified(tmp_path, body)

    assert "ValueError: edited" in cli("tune", "job.py", cwd=tmp_path).stderr


def test_a_compiled_kernels_builders_do_not_run_the_file(tmp_path):
    written(tmp_path / "k.c", "void k(double *y) { *y = V * 0 + 1; }")
    body = """
        with open("runs", "a") as file: print(os.nice(0), file=file)
        def flags(V): return [f"-O{V}"]
        kernel = tt.CKernel("k.c", "k", flags=flags)
        job = tt.Job(kernel, tt.Space({"V": [1, 2]}), arguments=lambda: {"y": tt.Out(np.zeros(1))})
        """

    cli_json("tune", file_of(tmp_path, body), cwd=tmp_path)

    assert len(set((tmp_path / "runs").read_text().split())) == 1  # builders run at a lower priority


@pytest.mark.parametrize("w", ["np.random.default_rng().random(64)", "os.getpid()"])
def test_the_files_of_a_comparison_share_values_that_differ_in_each_run(tmp_path, w):
    file_of(tmp_path, f"w = {w}\ndef op(x): return w * x", "old.py")
    file_of(tmp_path, "from old import w\ndef op(x): return x * w", "new.py")

    assert cli_json("compare", "old.py:op", "new.py:op", cwd=tmp_path)["verdict"] != "wrong"


def test_an_edit_during_a_comparison_does_not_reach_it(tmp_path):
    mend = "Path('new.py').write_text('def op(x): return 2 * x')"
    file_of(tmp_path, f"def op(x): {mend}; return 2 * x", "old.py")
    file_of(tmp_path, "def op(x): return 3 * x", "new.py")

    assert [cli("compare", "old.py:op", "new.py:op", cwd=tmp_path).returncode for _ in range(2)] == [1, 0]


@pytest.mark.long
def test_an_operator_and_a_module_that_the_file_gives_torch_work_in_a_worker(tmp_path):
    pytest.importorskip("torch")
    body = """
        import torch
        layer = torch.nn.Linear(64, 4)
        @torch.library.custom_op("ours::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor: return 2 * x
        def arguments(): return {"x": torch.randn(8, 64)}
        @torch.no_grad()
        def op(x, V): return layer(twice(x) if V else torch.ops.ours.twice(x))
        job = job_of(op, lambda x: layer(x + x).detach())
        """

    assert_verified(tmp_path, body)


def test_files_that_are_closed_leave_at_most_one_import_hook_behind(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(users_file, "_torch_seed", [], raising=False)
    hooks = len(sys.meta_path)

    for _ in range(3):
        with closing(users_file.UsersFile(written(tmp_path / "job.py", "x = 1"), "a_job", [])) as file:
            file.variables()

    assert len(sys.meta_path) <= hooks + 1
