"""The benchmarks of `compare`, as far as they run without a GPU."""

import re
import subprocess
import sys

import pytest
from jobs import EXAMPLES

pytestmark = pytest.mark.xdist_group("benchmarks")  # groups start first, and these must not be the last to end

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.tanh(x)

def get_inputs():
    return [torch.randn(256)]

def get_init_inputs():
    return []
"""


def benchmark(script, *arguments):
    pytest.importorskip("torch")
    command = [sys.executable, EXAMPLES.parent / "benchmarks" / script, *arguments, "--processes", "1"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.long
def test_every_fused_kernel_is_right_and_every_mutant_is_wrong():
    pytest.importorskip("triton")

    printed = benchmark("rewrites.py", "--small", "--errors-only", "--limit", "600")

    right, mutants = ([float(each) for each in re.findall(rf"{side} (\d\S+)", printed)] for side in ("right", "mutant"))
    assert "24 right kernels: {'measured': 24}" in printed and "72 mutants: {'measured': 72}" in printed
    assert max(right) < 1e-5 and min(mutants) > 1e-3


@pytest.mark.long
def test_the_rewrites_go_on_after_one_runs_out_of_time():
    pytest.importorskip("triton")

    printed = benchmark("rewrites.py", "--small", "--kind", "right", "--only", "decode", "--limit", "0.001")

    assert "2 right kernels: {'timeout': 2}" in printed


@pytest.mark.long
def test_a_refused_solution_comes_with_both_errors_against_float64(tmp_path):
    (folder := tmp_path / "right/tanh").mkdir(parents=True)
    (folder / "problem.py").write_text(PROBLEM)
    (folder / "solution.py").write_text(PROBLEM.replace("class Model", "class ModelNew").replace("(x)", "(x) * 1.05"))

    printed = benchmark("solutions.py", tmp_path)

    old, new = map(float, re.search(r"as given: old rms (\S+) .*; new rms (\S+)", printed).groups())
    assert old < 1e-6 and new == pytest.approx(0.05)
    assert "other weights:" in printed and "1 right: {'refused': 1}" in printed
