"""OpenCL kernels, on PoCL and on a GPU."""

import json
import re

import numpy as np
import pytest
from jobs import KERNELS, doubling, doubling_job, opencl_device, written
from stores import run

import truetune as tt
from truetune.core.config import Config
from truetune.engine.session.options import Options
from truetune.engine.session.prepare import prepare
from truetune.workers.local import LocalCluster

pytestmark = pytest.mark.xdist_group("opencl")

FAULTS = {
    0: ("ok", ""),
    1: ("build_failed", "faults.cl:3.*this config is not supported"),
    2: ("launch_failed", "CL_INVALID_WORK_GROUP_SIZE"),
    3: ("crashed", "segmentation fault|illegal memory access"),
    5: ("timeout", "ran past the limit"),
    6: ("screened", "1,073,741,824 bytes of local memory"),
    7: ("unwritten", r"512 of 1,024 elements of y were never written, starting at y\[512\]"),
    8: ("wrong", r"1 of 1,024 elements of y differ, starting at y\[5\]"),
    9: ("out_of_bounds", "past the end of y, at element 1,024 of 1,024"),
    11: ("modified_input", r"x\[3\]"),
    12: ("unstable", "varies between launches"),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    opencl_device(request.param)
    return request.param


def faulty(**settings):
    usual = {"grid": 16, "block": 64, "shared_bytes": lambda MODE: 2**30 if MODE == 6 else 256}
    return tt.OpenCLKernel(KERNELS / "faults.cl", "twice", **usual | settings)


def test_each_fault_gets_its_status_and_reason_and_is_not_picked(device):
    result = tt.tune(doubling_job(faulty(device=device), {"MODE": list(FAULTS)}, needs=lambda: {"threads": 64}))

    for trial, (status, reason) in ((each, FAULTS[each.config["MODE"]]) for each in result.trials):
        assert trial.status == status and re.search(reason, trial.detail), trial
    assert len(result.trials) == len(FAULTS)
    assert (result.best, result.verified) == ({"MODE": 0}, "reference")


def build_here(kernel, device, **config):
    """Build in this process, as for a GPU."""
    from truetune.backends.opencl.compiler import OpenCLCompiler

    job = doubling_job(kernel, {name: [value] for name, value in config.items()})
    problem = prepare(job, Options(), LocalCluster())[0]
    return OpenCLCompiler(problem.backend._unit, device).build(
        Config(config), problem.backend._shapes[job.workloads[0]], None
    )


def test_an_error_names_the_users_line_though_the_compiler_ignores_line_directives(monkeypatch):
    device = opencl_device("cpu")
    from truetune.devices.opencl.context import Context

    def as_nvidias(context, source, options, compile=Context.compile):
        _, _, after = source.partition(b"\n")
        return compile(context, b'#line 2 "<kernel>"\n' + after.replace(b"#line", b"//"), options)

    monkeypatch.setattr(Context, "compile", as_nvidias)

    assert re.search(FAULTS[1][1], build_here(faulty(), device, MODE=1, OTHER=5).detail)


def test_a_job_for_the_cpu_asks_for_no_gpu_where_the_tuner_has_no_device(monkeypatch):
    opencl_device("cpu")
    job = doubling_job(faulty(device="cpu"), {"MODE": [0]})
    cases = prepare(job, Options(), LocalCluster())[0].backend._shapes

    def none(platform, device):
        raise tt.InputError("no OpenCL device was found.")

    monkeypatch.setattr("truetune.devices.opencl.devices.find_devices", none)

    assert job.kernel.backend(job, [cases[job.workloads[0]]]).traits.hosting.gpus == 0


def test_a_header_in_the_working_folder_is_not_read_unwatched(tmp_path, monkeypatch):
    monkeypatch.chdir(written(tmp_path / "stray.h", "#error it was read").parent)
    path = written(tmp_path / "own/k.cl", '#include "stray.h"\n__kernel void twice(ARGUMENTS) {}')

    failure = build_here(tt.OpenCLKernel(path, "twice", grid=1, block=1), opencl_device("cpu"), ARGUMENTS="void")

    assert "'stray.h' file not found" in failure.detail


def test_checks_that_the_environment_builds_with_fast_math_are_refused(monkeypatch):
    device = opencl_device("cpu")
    from truetune.devices.opencl.context import context_for
    from truetune.devices.opencl.memory import OpenCLMemory

    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-fast-relaxed-math")

    with pytest.raises(tt.InputError, match="they would accept a NaN"):
        OpenCLMemory(context_for(device))


def test_a_t1_job_runs_with_its_header_and_its_local_and_constant_memory(device, tmp_path):
    written(tmp_path / "my headers/factor.h", "#define FACTOR factors[1]")
    source = """
        #include "my headers/factor.h"
        __kernel void scale(__global float *y, __local float *tile, __constant float *factors, uint n) {
          tile[get_local_id(0)] = FACTOR * get_global_id(0);
          barrier(CLK_LOCAL_MEM_FENCE);
          if (get_global_size(0) == n) y[get_global_id(0)] = tile[get_local_id(0) % block_size_x];
        }
    """
    written(tmp_path / "scale.cl", source)
    floats = {"Type": "float", "MemoryType": "Vector", "Size": 256}
    kernel = {"Language": "OpenCL", "KernelName": "scale", "KernelFile": "scale.cl", "GlobalSizeType": "OpenCL"}
    kernel |= {"GlobalSize": {"X": 256}, "LocalSize": {"X": "ITEMS"}}
    kernel["Arguments"] = [
        floats | {"Name": "y"},
        floats | {"Name": "tile", "MemoryType": "Local"},
        floats | {"Name": "factors", "AccessType": "ReadOnly", "MemType": "Constant", "FillValue": 3},
        {"Name": "n", "Type": "uint32", "MemoryType": "Scalar", "FillValue": 256},
    ]
    kernel["ReferenceArguments"] = [{"TargetName": "y", "FillType": "Generator", "DataSource": "3 * i"}]
    space = {"TuningParameters": [{"Name": "ITEMS", "Values": [32, 2**20], "Default": 32}]}
    (tmp_path / "job.json").write_text(json.dumps({"ConfigurationSpace": space, "KernelSpecification": kernel}))

    result = json.loads(run("tune", tmp_path / "job.json", "--db", tmp_path / "t.db", "--json").stdout)

    assert (result["best"], result["verified"]) == ({"ITEMS": 32}, "reference")
    assert "1,048,576 work-items a work-group" in result["trials"][1]["detail"]


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"platform": "no such"}, doubling(), "no OpenCL platform matches platform='no such'. .* from: 0: "),
        ({"device": 99}, doubling(), "no OpenCL device matches device=99"),
        ({"shared_bytes": [-1]}, doubling(), "shared_bytes must be a whole number of bytes"),
        ({}, doubling() | {"x": doubling()["x"].astype("float64")}, "float64"),
        ({}, doubling() | {"more": 1}, "takes 3 arguments"),
    ],
)
def test_a_mistake_is_named_before_any_build(settings, arguments, message):
    opencl_device("cpu")

    with pytest.raises(tt.InputError, match=message):
        tt.tune(doubling_job(faulty(**settings), {"MODE": [0]}, arguments=arguments))


def test_a_property_is_read_as_bytes_and_an_unknown_one_is_none(device):
    from truetune.devices.opencl.devices import find_devices, handle_of
    from truetune.devices.opencl.driver import cl, raw_info

    handle = handle_of(find_devices(None, device)[0])

    assert raw_info(handle, cl.device_info.NAME, 256).rstrip(b"\0").decode() == handle.name
    assert raw_info(handle, 0xFFFF, 16) is None


@pytest.mark.gpu
def test_on_a_gpu_a_kernel_with_half_the_work_is_picked_by_energy():
    opencl_device("gpu")
    source = """__kernel void twice(__global float *y, __global const float *x, int n) {
      int i = get_global_id(0);
      float waste = x[i % n];
      for (int step = 0; step < WORK; step++) waste = waste * waste + 0.1f;
      if (i < n || waste == 123) y[i % n] = 2 * x[i % n];
    }"""
    kernel = tt.OpenCLKernel(lambda: source, "twice", grid=4096, block=256, platform="nvidia")

    result = tt.tune(doubling_job(kernel, {"WORK": [20_000, 10_000]}), objective="energy", max_slowdown=0.1)

    assert (result.best, result.verdict) == ({"WORK": 10_000}, "faster")
    assert 10 < result.joules[""] / result.times[""] < 1500


LINE = """
    typedef struct { float gain, shift; } Line;
    __kernel void k(__global float *y, __global const float *x, TYPE line) {
      y[get_global_id(0)] = ((float *)&line)[0] * x[get_global_id(0)] + ((float *)&line)[1];
    }
"""


def line_job(device, declared, line):
    kernel = tt.OpenCLKernel(lambda: LINE.replace("TYPE", declared), "k", grid=16, block=64, device=device)
    arguments = doubling()
    arguments = {"y": arguments["y"], "x": arguments["x"], "line": line}
    return tt.Job(kernel, tt.Space({}), arguments=arguments, reference=lambda x, line: line["x"] * x + line["y"])


def test_a_vector_of_pyopencls_is_passed_by_value(device):
    from pyopencl.cltypes import make_float2

    result = tt.tune(line_job(device, "float2", make_float2(3, 1)))

    assert ([trial.status for trial in result.trials], result.verified) == (["ok"], "reference")


@pytest.mark.parametrize("declared", ["float2", "Line"], ids=["as the source shows", "as only the driver knows"])
def test_an_array_is_refused_where_the_kernel_takes_a_value(device, declared):
    line = np.array((3, 1), [("x", "f4"), ("y", "f4")])

    with pytest.raises(tt.InputError, match=f"takes {declared} line by value, but the argument line is an array"):
        tt.tune(line_job(device, declared, line))
