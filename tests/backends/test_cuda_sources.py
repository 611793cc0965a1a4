"""What NVRTC builds, and on which drivers and devices. CI runs this file under CUDA 12 as well as CUDA 13."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from jobs import KERNELS, doubling_job, job_file, statuses, written
from typer.testing import CliRunner

import truetune as tt
from truetune.backends import gpus
from truetune.backends.cuda.arguments import kernel_arguments
from truetune.cases.arrays import to_host
from truetune.cases.conversion import kernel_argument
from truetune.cli import app
from truetune.core.arguments import Scalar
from truetune.core.backend import Artifact, Device, Runnable
from truetune.core.config import Config
from truetune.core.memory import Region
from truetune.devices.cuda import nvrtc, versions
from truetune.devices.cuda.support import support_code
from truetune.engine.explore.preview import _Assumed
from truetune.engine.session.options import Options
from truetune.engine.session.prepare import prepare
from truetune.measure.runner import Misfit
from truetune.workers.local import LocalCluster

pytest.importorskip("cuda.bindings")
gpu = pytest.mark.gpu
TWICE = "__global__ void twice(float *y, const float *x, int n) { y[threadIdx.x] = V * x[threadIdx.x]; %s }\n"


def backend_of(path, **settings):
    job = doubling_job(tt.CudaKernel(path, "twice", **{"grid": 1, "block": 32} | settings), {"V": [2]})
    return prepare(job, Options(), _Assumed("sm_90"))[0].backend, Config(V=2), job.workloads[0]


def built(tmp_path, headers="", statement="", cc="9.0", rest="", **settings):
    text = "".join(f"#include <{each}>\n" for each in headers.split()) + TWICE % statement + rest
    backend, config, workload = backend_of(written(tmp_path / "k.cu", text), **settings)
    return backend.build(config, workload, Device("GPU", cc))


@pytest.mark.parametrize(
    ("headers", "statement"),
    [
        ("cuda.h cuda_runtime.h", "y[0] = sizeof(CUtensorMap) + CU_TENSOR_MAP_SWIZZLE_128B + cuuint32_t(1);"),
        ("type_traits limits cfloat", "y[0] = std::numeric_limits<std::decay_t<float &>>::max() - FLT_MAX;"),
        ("stdint.h cuda/std/cstdint climits", "y[0] = std::uint64_t(INT64_MAX) + cuda::std::int64_t(CHAR_BIT);"),
        ("cooperative_groups.h stdint.h", "y[0] = int64_t(1);"),
        ("algorithm cmath cstdio iostream cublas_v2.h", "y[0] = std::min(std::sqrt(x[0]), 1.f); using namespace std;"),
        ("mma.h cuda_bf16.h sys/types.h", "uint i = 0; y[i] = nvcuda::wmma::mem_row_major;"),
        ("", 'uint i = 0; asm volatile("wgmma.fence.sync.aligned;");'),
    ],
)
def test_device_code_builds_with_the_usual_headers_and_the_devices_own_features(tmp_path, headers, statement):
    artifact = built(tmp_path, headers, statement)

    assert isinstance(artifact, Artifact), artifact
    assert artifact.details["sizes"] == [8, 8, 4]


@pytest.mark.parametrize("name", ["cuda_extras.h", "cuda/extras.cuh"])
def test_a_source_keeps_its_own_uint_and_its_own_header_sees_the_parameters(tmp_path, name):
    written(tmp_path / "inc" / name, 'typedef unsigned long long uint; static_assert(V == 2, "");')

    assert isinstance(built(tmp_path, name, include=tmp_path / "inc"), Artifact)


@pytest.mark.parametrize("name", ["common.h", "math.h"])
def test_a_header_beside_the_source_is_hidden_by_no_stand_in_and_by_no_file_in_the_working_folder(
    tmp_path, monkeypatch, name
):
    written(tmp_path / "own" / name, "#define BESIDE 1")
    monkeypatch.chdir(written(tmp_path / name, "#define BESIDE 0").parent)

    artifact = built(tmp_path / "own", rest=f'#include "{name}"\nstatic_assert(BESIDE, "");')

    assert isinstance(artifact, Artifact), artifact


def test_a_header_that_lies_only_in_the_working_folder_is_found_and_an_edit_to_it_is_seen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcomes, seen = [], set()

    for value in (1, 0):
        written(tmp_path / "lib/a.h", f'static_assert({value}, "");')
        outcomes.append(built(tmp_path / "own", rest='#include "lib/a.h"\n'))
        seen.add(backend_of(tmp_path / "own/k.cu")[0].fingerprint())

    assert [isinstance(each, Artifact) for each in outcomes] == [True, False]
    assert len(seen) == 2


@pytest.mark.parametrize("flags", ["--include-path {0}", "--pre-include {0}/a.h", "-include={0}/a.h"])
def test_an_edit_to_a_header_is_seen_however_its_flag_is_spelt(tmp_path, flags):
    source, seen = written(tmp_path / "own/k.cu", '#include "a.h"\n' + TWICE % ""), set()

    for value in (1, 2):
        written(tmp_path / "a.h", f"#define A {value}")
        seen.add(backend_of(source, flags=flags.format(tmp_path))[0].fingerprint())

    assert len(seen) == 2


def test_a_parameter_is_a_macro_though_a_copy_of_cccl_has_a_template_parameter_of_its_name(tmp_path):
    written(tmp_path / "cccl/cub/config.cuh", "template <int V> struct Theirs {};")

    assert isinstance(built(tmp_path, "cub/config.cuh", include=tmp_path / "cccl"), Artifact)


def test_a_macro_that_a_template_parameter_hides_is_warned_of(tmp_path):
    source = "template <int V> struct Other {};\n#ifndef V\n#define V 1\n#endif\n" + TWICE % ""

    (warning,) = map(str, backend_of(written(tmp_path / "k.cu", source))[0].notices)

    assert "V is not defined as a macro" in warning


def test_a_number_takes_the_kind_that_a_typedef_hides_or_is_refused(tmp_path):
    source = (
        "typedef float real; typedef int count; __global__ void twice(float *y, real x, count n) { *y = V * x * n; }"
    )
    job = tt.Job(
        tt.CudaKernel(written(tmp_path / "k.cu", source), "twice", grid=1, block=1),
        tt.Space({"V": [2]}),
        arguments={"y": tt.Out(np.zeros(1, np.float32)), "x": 2, "n": 3},
    )
    backend = prepare(job, Options(), _Assumed("sm_90"))[0].backend
    artifact = backend.build(Config(V=2), job.workloads[0], Device("GPU", "9.0"))

    def passed(x, n):
        return kernel_arguments(artifact, [Scalar("y", None), Scalar("x", x), Scalar("n", n)], {}, {})[1:]

    assert passed(2, 3) == passed(2.0, np.int32(3)) == [np.float32(2).tobytes(), np.int32(3).tobytes()]
    with pytest.raises(Misfit, match="the argument n is a float"):
        passed(2, 3.0)


def passed_as(tmp_path, cc, before, use, argument):
    """Return the bytes that a kernel gets for a parameter `x`, whose type `T` is defined in `before`."""
    source = f"{before}; __global__ void twice(float *y, T x) {{ *y = V * {use}; }}"
    kernel = tt.CudaKernel(written(tmp_path / "k.cu", source), "twice", grid=1, block=1)
    job = tt.Job(kernel, tt.Space({"V": [2]}), arguments={"y": tt.Out(np.zeros(1, "f")), "x": argument})
    backend = prepare(job, Options(), _Assumed("sm_90"))[0].backend
    artifact = backend.build(Config(V=2), job.workloads[0], Device("GPU", cc))
    given = [Scalar("y", None), kernel_argument("x", argument, None)]
    return kernel_arguments(artifact, given, {}, {"x": Region(256, 8)})[1]


@pytest.mark.parametrize("cc", ["9.0", "10.0"])
def test_an_array_goes_into_a_struct_only_if_that_may_hold_a_pointer(tmp_path, cc):
    array = np.ones(2, "f")

    assert passed_as(tmp_path, cc, "typedef struct { float *p; } T", "*x.p", array) == (256).to_bytes(8, "little")
    with pytest.raises(Misfit, match="takes a struct by value"):
        passed_as(tmp_path, cc, "typedef struct { float a, b; } T", "x.a * x.b", array)
    with pytest.raises(Misfit, match="takes a struct by value"):
        passed_as(tmp_path, cc, "typedef float2 T", "x.x * x.y", array)


@pytest.mark.parametrize(("header", "kind", "bits"), [("fp16", "__half", 0x3C00), ("bf16", "__nv_bfloat16", 0x3F80)])
def test_a_number_becomes_the_short_float_that_a_typedef_hides(tmp_path, header, kind, bits):
    for one in (1, 1.0):
        found = passed_as(tmp_path, "9.0", f"#include <cuda_{header}.h>\ntypedef {kind} T", "float(x)", one)

        assert found == bits.to_bytes(2, "little")


@pytest.mark.parametrize("rest", ["void run() { twice<<<1, 1>>>(0, 0, 0); }", "int main() {}"])
@pytest.mark.parametrize("headers", ["", "cuda.h sys/mman.h"])
def test_host_code_is_sent_to_the_launcher(tmp_path, headers, rest):
    assert "use tt.CudaLauncher" in built(tmp_path, headers, rest=rest).detail


def test_an_error_in_device_code_is_not_sent_to_the_launcher(tmp_path):
    assert "CudaLauncher" not in built(tmp_path, statement="undeclared();").detail


def test_a_dry_run_fails_only_if_every_sample_build_does(tmp_path):
    written(tmp_path / "k.cu", TWICE % 'static_assert(V == 2, "only two");')

    def dry_run(values):
        job = job_file(
            tmp_path, f"job = doubling_job(tt.CudaKernel('k.cu', 'twice', grid=1, block=32), {{'V': {values}}})"
        )
        return CliRunner().invoke(app, ["tune", str(job), "--dry-run", "--jobs", "1"])

    none, only_the_default = dry_run([3, 4]), dry_run(list(range(2, 200)))

    assert (none.exit_code, only_the_default.exit_code) == (1, 0)
    assert "only two" in none.stdout and "every sample build of twice failed" in none.stderr


def test_our_own_kernels_and_a_twin_build_for_the_oldest_architecture():
    cc = "7.0" if nvrtc.version() < (13, 0) else "7.5"
    backend, config, workload = backend_of(KERNELS / "slow.cu", flags="-DKIND=0 -DSLOW=1 -DTAG=0")
    artifact = backend.build(config, workload, device := Device("GPU", cc))

    assert support_code(cc)
    assert backend.twin(Runnable(config, artifact, backend.launch(config, workload)), device).code
    assert versions.why_unusable(cc) == ""


@pytest.mark.parametrize(
    ("driver", "library", "cc", "message"),
    [
        ((12, 4), 13, "9.0", r"driver is too old: it supports CUDA 12\.4, .* is CUDA 13\. .*truetune\[cuda12\]"),
        ((11, 8), 12, "8.0", r"driver is too old: it supports CUDA 11\.8, .* Upgrade the driver\.$"),
        ((13, 0), 13, "7.0", r"cannot build for compute capability 7\.0\. Install truetune\[cuda12\]"),
    ],
)
def test_a_driver_or_gpu_that_is_too_old_is_named(monkeypatch, driver, library, cc, message):
    monkeypatch.setattr(versions, "driver_version", lambda: driver)
    monkeypatch.setattr(versions, "bindings_major", lambda: library)
    monkeypatch.setattr(nvrtc, "version", lambda: (library, 0))
    monkeypatch.setattr(nvrtc, "architectures", lambda: [75, 80, 90])
    monkeypatch.setattr(gpus, "find_gpus", lambda: [Device("GPU", cc)])

    with pytest.raises(tt.InputError, match=message):
        tt.tune(doubling_job(tt.CudaKernel(KERNELS / "faults.cu", "twice", grid=4, block=256), {"MODE": [0]}))


def test_an_unknown_architecture_is_screened_by_the_drivers_limits(monkeypatch):
    told = {"threads_per_sm": 2048, "blocks_per_sm": 32, "reserved_shared_bytes": 0}
    told |= {"shared_bytes_per_sm": 1000, "shared_bytes_per_block": 1000}
    monkeypatch.setattr(gpus, "find_gpus", lambda: [Device("Future", "99.0"), Device("Known", "9.0")])
    monkeypatch.setattr(gpus, "limits_from_driver", lambda device: tuple(told.items()))
    backend, config, workload = backend_of(KERNELS / "faults.cu", shared_bytes=1001)

    future, known = (backend.screen(config, workload, device, None) for device in gpus.require_gpus())

    assert ("the device allows 1,000" in future.detail, known) == (True, None)


def test_an_exclusive_gpu_gets_no_spare_worker():
    backend, *_ = backend_of(KERNELS / "faults.cu")

    workers = [LocalCluster().measurer(backend, None, Device("GPU", exclusive=each)) for each in (False, True)]

    assert [worker._spare for worker in workers] == [True, False]


def test_an_exclusive_gpu_is_waited_for_and_then_named(monkeypatch):
    from truetune.devices.cuda import context

    busy = context.cu.CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE, None
    answers = [busy, busy, (0, "context")]
    monkeypatch.setattr(context, "cu", SimpleNamespace(cuDevicePrimaryCtxRetain=lambda _: (answers or [busy]).pop(0)))

    assert context._retained(0, exclusive=True) == "context"
    monkeypatch.setattr(context, "_HANDOVER_S", 0)
    with pytest.raises(tt.InputError, match="exclusive-process mode, and another process holds it"):
        context._retained(0, exclusive=True)


def test_an_array_is_read_while_its_own_gpu_is_current():
    current = []

    class Gpu:
        def __enter__(self):
            current.append(self)

        def __exit__(self, *error):
            current.pop()

    class Array:
        __module__, device = "cupy", Gpu()

        def __dlpack__(self):
            if current != [self.device]:
                raise BufferError("it is on another device")
            return np.arange(3.0).__dlpack__()

    assert to_host(Array(), "x").values.tolist() == [0, 1, 2]


@gpu
def test_the_drivers_limits_equal_the_tables():
    from truetune.devices.cuda.devices import describe, limits_from_driver
    from truetune.resources.devices import limits, limits_of

    device = gpus.require_gpus()[0]
    unknown = replace(device, arch="99.0", limits=limits_from_driver(device))

    assert limits_of(unknown) == replace(limits(device.arch), shared_step_bytes=128)
    assert describe(0).exclusive == device.exclusive


@gpu
def test_a_job_runs_with_the_single_worker_of_an_exclusive_gpu(monkeypatch):
    found = [replace(gpus.find_gpus()[0], exclusive=True)]
    monkeypatch.setattr(gpus, "find_gpus", lambda: found)

    result = tt.tune(doubling_job(tt.CudaKernel(KERNELS / "faults.cu", "twice", grid=4, block=256), {"MODE": [0]}))

    assert result.verified == "reference" and "a fresh process" in result.checked


@gpu
def test_a_cooperative_launch_may_sync_its_grid_and_fails_if_that_does_not_fit(tmp_path):
    source = """
        #include <cooperative_groups.h>
        __global__ void twice(float *y, const float *x, int n) {
          const int i = blockIdx.x * 256 + threadIdx.x;
          if (i < n) y[i] = x[i];
          cooperative_groups::this_grid().sync();
          if (i < n) y[n - 1 - i] *= 2;
        }"""
    path = written(tmp_path / "k.cu", source)
    kernel = tt.CudaKernel(path, "twice", grid=lambda GRID: GRID, block=256, cooperative=True)

    result = tt.tune(doubling_job(kernel, {"GRID": [4, 8, 100_000]}))

    assert statuses(result, "GRID") == {4: "ok", 8: "ok", 100_000: "launch_failed"}
