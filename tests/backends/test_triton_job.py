"""Triton kernels in job files."""

import json

import numpy as np
import pytest
import triton_kernels as kernels
from jobs import cli, job_file, statuses, written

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


def test_a_kernel_file_may_call_a_function_beside_it_and_a_constexpr_function(tmp_path):
    constant = "constexpr_function" if hasattr(kernels.triton, "constexpr_function") else pytest.skip("Triton 3.5")
    parts = f"""
        import triton, triton.language as tl

        @triton.{constant}
        def doubled(n):
            return 2 * n

        @triton.jit
        def halve(values):
            return values / 2
    """
    source = """
        import triton, triton.language as tl
        from kernel_parts import doubled, halve

        @triton.jit
        def halves(out, BLOCK: tl.constexpr):
            i = tl.program_id(0) * doubled(BLOCK) + tl.arange(0, doubled(BLOCK))
            tl.store(out + i, halve(i))
    """
    written(tmp_path / "kernel_parts.py", parts)
    kernel = tt.TritonKernel(written(tmp_path / "halves.py", source), "halves", grid=lambda BLOCK: 32 // BLOCK)
    arguments, right = {"out": tt.Out(np.zeros(64, np.float32))}, np.arange(64, dtype=np.float32) / 2

    result = tt.tune(tt.Job(kernel, tt.Space({"BLOCK": [16, 32]}), arguments=arguments, reference=lambda: right))

    assert statuses(result, "BLOCK") == {16: "ok", 32: "ok"}
