"""CUDA kernels. Those tests that need no GPU go as far as the compiler."""

import json
import subprocess
import sys

import numpy as np
import pytest
from jobs import EXAMPLES, KERNELS, cli_json, doubling, doubling_job, job_file, statuses, written
from typer.testing import CliRunner

import truetune as tt
from truetune.cli import app

pytest.importorskip("cuda.bindings")
gpu = pytest.mark.gpu

TWICE = """
    #include <cstdint>
    #include <cuda_fp16.h>
    __global__ void twice(T *y, const T *x, uint32_t n) { if (threadIdx.x < n) y[threadIdx.x] = T(K) * x[threadIdx.x]; }
"""


def dry_run(job, *flags):
    return CliRunner().invoke(app, ["tune", str(job), "--dry-run", "--jobs", "1", *flags], catch_exceptions=False)


def test_a_dry_run_needs_no_gpu_and_shows_what_is_screened_and_why(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel = "tt.CudaKernel(KERNELS / 'faults.cu', 'twice', grid=4, block=lambda B: B, shared_bytes=lambda S: S)"
    job = job_file(tmp_path, f"job = doubling_job({kernel}, {{'MODE': [0], 'B': [256, 2048], 'S': [0, 150_000]}})")

    newer, older = (json.loads(dry_run(job, "--arch", arch, "--json").stdout) for arch in ("sm_90", "sm_86"))

    assert (newer["size"], newer["screened"], older["screened"], newer["failures"]) == (4, 2, 3, [])
    assert "150,000 bytes of shared memory a block, and the device allows 101,376" in json.dumps(older["reasons"])
    assert newer["estimated_s"] > 0
    assert not (tmp_path / "truetune.db").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("'gone', grid=4, block=256", "cannot be built for gone"),
        ("'twice', grid=4, block=256, flags=['--nonsense']", "--nonsense"),
        ("'twice', grid=lambda MODE: 1024 / 256, block=256", "grid must be one to three whole numbers"),
        ("'twice', grid=lambda MOD: 4, block=256", "Did you mean MODE?"),
    ],
)
def test_a_bad_cuda_job_is_status_2(tmp_path, settings, message):
    source = written(tmp_path / "k.cu", "#define gone 1\n" + (KERNELS / "faults.cu").read_text())
    job = job_file(tmp_path, f"job = doubling_job(tt.CudaKernel({str(source)!r}, {settings}), {{'MODE': [0]}})")

    done = dry_run(job)

    assert done.exit_code == 2
    assert message in done.stderr


@gpu
@pytest.mark.parametrize("example", ["convolution", "reduction"])
def test_an_example_gives_a_verified_pick(tmp_path, example):
    result = cli_json(
        "tune", EXAMPLES / example / "job.py", "--budget", 32, "--strategy", "random", "--seed", 0, cwd=tmp_path
    )

    assert {trial["status"] for trial in result["trials"]} <= {"ok", "screened"}
    assert (result["verdict"], result["verified"]) == ("faster", "reference")
    expected = "The pick is at the edge", "Another process", "Samples of one config"  # other tests share the device
    assert [each for each in result["warnings"] if not each.startswith(expected)] == []


@gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_device_arrays_are_read_and_never_changed(tmp_path, library):
    module = pytest.importorskip(library)
    values = np.arange(64, dtype=np.float16)
    x = module.tensor(values, device="cuda") if library == "torch" else module.asarray(values)
    only_the_interface = type("Array", (), {"__cuda_array_interface__": x.__cuda_array_interface__})()
    kernel = tt.CudaKernel(written(tmp_path / "k.cu", TWICE), "twice", grid=1, block=64, flags=["-DT=half"])
    arguments = {"y": tt.Out(only_the_interface), "x": x, "n": 64}

    result = tt.tune(doubling_job(kernel, {"K": [2, 3], "IDLE": [0, 1]}, arguments=arguments))

    assert statuses(result, "K") == {2: "ok", 3: "wrong"}
    assert (result.verdict, result.ties, x.tolist()) == ("keep_default", [{"K": 2, "IDLE": 1}], values.tolist())
    assert result.trials[0].usage["registers"] > 0


@gpu
def test_an_argument_of_the_wrong_size_is_refused(tmp_path):
    source = written(tmp_path / "k.cu", "typedef int Count;" + TWICE.replace("uint32_t", "Count"))
    kernel = tt.CudaKernel(source, "twice", grid=1, block=64)

    with pytest.raises(tt.InputError, match="n has 8 bytes, but the kernel takes 4"):
        tt.tune(doubling_job(kernel, {"K": [2], "T": ["float"]}, arguments=doubling(64) | {"n": np.int64(64)}))


@gpu
@pytest.mark.parametrize(("kind", "kills"), [(0, 1), (1, 1), (2, 2), (3, 6)])
def test_slow_kernels_are_stopped_from_inside_where_that_is_safe(monkeypatch, kind, kills):
    """Twins come after the first kill. Kind 2 has a variable, so it gets time for set-up. Kind 3 can have no twin."""
    from truetune.workers import process

    deaths, retire = [], process.ProcessWorker._retire
    monkeypatch.setattr(
        process.ProcessWorker, "_retire", lambda self, child: (deaths.append(not self._closed), retire(self, child))
    )
    kernel = tt.CudaKernel(KERNELS / "slow.cu", "twice", grid=250_000 if kind == 1 else 4, block=256)

    result = tt.tune(doubling_job(kernel, {"KIND": [kind], "SLOW": [0, 1], "TAG": [0, 1, 2]}))

    assert [trial.status for trial in result.trials] == ["ok"] * 3 + ["timeout"] * 3
    assert all(trial.limit_s < 0.05 for trial in result.trials[3:])
    assert sum(deaths) == kills + 1  # the pick gets a fresh process


@gpu
def test_a_kernel_that_is_slow_only_on_its_first_launch_is_not_cut_off(tmp_path):
    source = """
        __device__ int ready;
        __global__ void twice(float *y, const float *x, int n) {
          const long long start = clock64();
          while (SETS_UP && !ready && clock64() - start < 100000000) __nanosleep(100);
          __syncthreads();
          ready = 1;
          y[threadIdx.x] = 2 * x[threadIdx.x];
        }
    """
    kernel = tt.CudaKernel(written(tmp_path / "k.cu", source), "twice", grid=1, block=64)

    result = tt.tune(doubling_job(kernel, {"SETS_UP": [0, 1]}, arguments=doubling(64)))

    assert statuses(result, "SETS_UP") == {0: "ok", 1: "ok"}


@gpu
def test_a_gpu_that_another_process_uses_is_warned_of():
    pytest.importorskip("torch")
    load = "import time, torch\nend = time.time() + 300\ntorch.cuda._sleep(1); print(flush=True)\n"
    load += "while time.time() < end: torch.cuda._sleep(10**8); torch.cuda.synchronize()"
    kernel = tt.CudaKernel(KERNELS / "faults.cu", "twice", grid=4, block=256)
    with subprocess.Popen([sys.executable, "-c", load], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        try:
            result = tt.tune(doubling_job(kernel, {"MODE": [0]}))
        finally:
            other.kill()

    assert any("Another process is using the GPU" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    "text", ["", "__global__ void sample(float *y, cudaTextureObject_t t) { *y = tex1D<float>(t, 0); }"]
)
def test_a_parameter_may_share_a_name_with_the_compilers_own_headers(tmp_path, text):
    written(tmp_path / "k.cu", TWICE + text)
    job = job_file(
        tmp_path, "job = doubling_job(tt.CudaKernel('k.cu', 'twice', grid=1, block=64), {'T': ['float'], 'K': [2]})"
    )

    assert cli_json("tune", job, "--dry-run", cwd=tmp_path)["failures"] == []


CHEATS = """
    __device__ float kept[1024];
    __global__ void twice(float *y, const float *x, int n) {
      const int i = blockIdx.x * 256 + threadIdx.x;
      if (V == 1 && kept[i] != 0) { y[i] = kept[i]; return; }
      float value = x[i];
      for (const long long start = clock64(); clock64() - start < (V == 0 ? 40000 : V == 3 ? 10000 : 0);) {}
      if (V == 2 && i == 0 && ((const volatile float *)x)[n] == 12345.f) value = 0;
      kept[i] = y[i] = 2 * value;
    }"""


@gpu
def test_variants_that_remember_or_read_too_far_give_way_to_the_next(tmp_path):
    kernel = tt.CudaKernel(written(tmp_path / "k.cu", CHEATS), "twice", grid=4, block=256)

    result = tt.tune(doubling_job(kernel, {"V": [0, 1, 2, 3]}))

    assert statuses(result, "V") == {0: "ok", 1: "wrong", 2: "out_of_bounds", 3: "ok"}
    assert result.best == {"V": 3}
    assert "unmapped memory" in result.checked and "a fresh process" in result.checked
