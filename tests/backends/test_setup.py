"""`setup` for CUDA and Triton kernels."""

import numpy as np
import pytest
from jobs import first_is_default, statuses, written

import truetune as tt

SOURCE = """
__global__ void total(float *y, const float *x, float *sum, int *done, int blocks) {
  atomicAdd(sum, x[blockIdx.x * 64 + threadIdx.x]);
  __threadfence();
  if (atomicAdd(done, 1) == blocks * 64 - 1) *y = atomicAdd(sum, 0);
}
"""


def values(n=1000):
    return np.random.default_rng(0).random(n, np.float32)


@pytest.mark.gpu
def test_a_cuda_kernel_gets_padded_inputs_and_fresh_workspaces(tmp_path):
    def setup(x, PAD):
        workspaces = {"sum": tt.Scratch(np.zeros(1, "f")), "done": tt.Scratch(np.zeros(1, "i"))}
        return {"x": np.pad(x, (0, 24), constant_values=PAD), "blocks": 16, **workspaces}

    kernel = tt.CudaKernel(written(tmp_path / "k.cu", SOURCE), "total", grid=16, block=64, setup=setup)
    arguments = {"y": tt.Out(np.empty(1, "f")), "x": values(), "sum": None, "done": None, "blocks": 0}

    result = tt.tune(
        tt.Job(kernel, first_is_default({"PAD": [0, 1]}), arguments=arguments, reference=lambda x: x.sum())
    )

    assert statuses(result, "PAD") == {0: "ok", 1: "wrong"}, result.trials
    assert "the outputs of timed launches" in result.checked


def test_a_triton_kernel_gets_what_setup_makes_from_each_case():
    pytest.importorskip("torch"), pytest.importorskip("triton")
    from triton_kernels import gathered

    def setup(x, SHIFT):
        return {"rolled": np.roll(x, SHIFT), "places": (np.arange(64) + min(SHIFT, 5)) % 64}

    job = tt.Job(
        tt.TritonKernel(gathered, grid=1, setup=setup),
        first_is_default({"SHIFT": [0, 5, 6]}),
        arguments=lambda seed: {"y": tt.Out(values(64)), "x": values(64) + seed},
        reference=lambda x: x,
    )
    result = tt.tune(job)

    assert statuses(result, "SHIFT") == {0: "ok", 5: "ok", 6: "wrong"}, result.trials
    assert "other seeds" in result.checked
