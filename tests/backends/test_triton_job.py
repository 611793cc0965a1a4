"""Triton kernels in job files, and what their IR says of each pointer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import triton_kernels as kernels
from jobs import cli, job_file, statuses

import truetune as tt
from truetune.workers.inline import InlineWorker
from truetune.workers.local import LocalCluster


def copying(n=1024):
    x = np.random.default_rng(0).random(n, np.float32)
    return {"out": tt.Out(x), "x": x, "n": n}


def test_a_triton_job_has_the_workers_isolation():
    kernel = tt.TritonKernel(kernels.faulty, grid=lambda BLOCK: max(1, 1024 // BLOCK - (BLOCK == 16)))
    space = tt.Space({"BLOCK": [128, 64, 16, 100, 256, 512]}, default={"BLOCK": 128})

    result = tt.tune(tt.Job(kernel, space, arguments=copying, reference=lambda x: {"out": x}), jobs=2)

    found = statuses(result, "BLOCK")
    assert found.pop(100) in ("build_failed", "launch_failed")
    assert found == {128: "ok", 64: "wrong", 16: "unwritten", 256: "crashed", 512: "ok"}


def test_too_little_device_memory_is_a_clear_error(monkeypatch):
    def refuse(*_, **__):
        raise kernels.torch.OutOfMemoryError

    monkeypatch.setattr("truetune.devices.torch.memory.torch.empty", refuse)
    monkeypatch.setattr(LocalCluster, "measurer", lambda self, backend, state, device: InlineWorker(state))
    job = tt.Job(tt.TritonKernel(kernels.faulty, grid=1), tt.Space({"BLOCK": [128]}), arguments=copying)

    with pytest.raises(tt.InputError, match="too little free memory"):
        tt.tune(job)


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"BLOK": [1]}, copying, "Did you mean BLOCK"),
        ({"num_warps": [1]}, copying, "takes BLOCK"),
        ({"BLOCK": [1]}, lambda: copying() | {"m": 1}, "no argument m"),
    ],
)
def test_names_that_do_not_fit_the_kernel_are_refused(parameters, arguments, message):
    with pytest.raises(tt.InputError, match=message):
        tt.tune(tt.Job(tt.TritonKernel(kernels.faulty, grid=1), tt.Space(parameters), arguments=arguments))


def test_builders_compile_a_kernel_from_a_file_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    body = f"""
        kernel = tt.TritonKernel({kernels.__file__!r}, "add", grid=8)
        arguments = lambda: {{"out": tt.Out(np.ones(8, "f")), "x": np.ones(8, "f"), "y": None, "n": np.int32(8)}}
        job = tt.Job(kernel, tt.Space({{"BLOCK": [32, 128], "num_warps": [4, 64]}}), arguments=arguments)
    """

    done = cli("tune", job_file(tmp_path, body), "--dry-run", "--arch", "sm_90", "--json", "--jobs", 1, cwd=tmp_path)

    found = json.loads(done.stdout or pytest.fail(done.stderr))
    assert found["screened"] == 2
    assert [failure.split(": ")[-1] for failure in found["failures"]] == ["32 is not supported"]


ROLES = """
import json
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor
from triton_kernels import *
from truetune.backends.triton.access import read_access
from truetune.backends.triton.compiling import AbsentDriver
from truetune.backends.triton.precision import read_errors

triton.runtime.driver.set_active(AbsentDriver(GPUTarget("cuda", 90, 32)))
f, half = torch.empty(64, 32), torch.empty(64, 32).bfloat16()
described = TensorDescriptor.from_tensor(f, [16, 32])
calls = {
    "add": (add, 2, (f, f, None, 9, 16)),
    "increment": (increment, 1, (f, 9, 16)),
    "through_table": (through_table, 1, (f.long(), 9, 16)),
    "described": (described_double, 2, (described, described, 16)),
    "tf32": (matmul, 3, (f, f, f, 32, 64, 16, 1)),
    "split": (matmul, 3, (half, half, half, 32, 64, 16, 2)),
    "eight bits": (eight_bit_product, 2, (f, f, 32)),
    "winding": (winding, 4, (f, f, f, f, 9, triton.__version__.startswith("3.6"))),
}
found = {}
for name, (kernel, count, arguments) in calls.items():
    ir = kernel.run(*arguments, grid=(1,), warmup=True).asm["ttir"]
    access = read_access(ir, count)
    found[name] = [sorted(access.reads), sorted(access.writes), max(read_errors(ir))]
print(json.dumps(found))
"""


def test_the_ir_shows_what_is_read_what_is_written_and_how_coarsely():
    environment = os.environ | {"TRITON_INTERPRET": "0"}

    done = subprocess.run(
        [sys.executable, "-c", ROLES], cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )

    assert json.loads(done.stdout or pytest.fail(done.stderr)) == {
        "add": [[1], [0], 0],
        "increment": [[0], [0], 0],
        "through_table": [[-1, 0], [-1], 0],
        "described": [[1], [0], 0],
        "tf32": [[1, 2], [0], 2**-8],
        "split": [[0, 1, 2], [0], 2**-3],
        "eight bits": [[1], [0], 0.5],
        "winding": [[0], [1, 2, 3], 0],
    }
