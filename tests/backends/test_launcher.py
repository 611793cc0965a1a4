"""Host functions that launch CUDA kernels. Those tests that need no GPU go as far as calling the built library."""

import ctypes
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import EXAMPLES, KERNELS, cli_json, doubling, doubling_job, statuses, written

import truetune as tt
from truetune.backends.library import load
from truetune.core.backend import Device
from truetune.core.config import Config
from truetune.engine.explore.preview import _Assumed, preview
from truetune.engine.session.options import Options
from truetune.engine.session.prepare import prepare
from truetune.toolchain import nvcc

gpu = pytest.mark.gpu
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
HOPPER = Device("sm_90", "9.0")
WAYS = re.findall(r"\w+", re.search(r"enum \{(.*?)\}", (KERNELS / "launchers.cu").read_text(), re.DOTALL)[1].lower())


def problem_of(job):
    return prepare(job, Options(), _Assumed("sm_90"))[0]


def ways_job(ways, cycles=(0,), **settings):
    parameters = {"way": [WAYS.index(each) for each in ways], "cycles": list(cycles)}
    return doubling_job(tt.CudaLauncher(KERNELS / "launchers.cu", "twice", **settings), parameters)


@needs_nvcc
def test_macros_template_arguments_and_arguments_reach_the_function_and_no_build_is_repeated(tmp_path):
    source = """
        #include <vector>
        float elsewhere();
        static int started;
        __global__ void unused(T *y) { *y = 0; }
        template <int ITEMS> void fill(int first, T *y, cudaStream_t stream, dim3 shape, float x, int last = 9) {
          const double all[] = {ITEMS, sizeof(T), 1. * first, 1. * shape.y, x, 1. * last, elsewhere(), 1. * started};
          std::copy(all, all + 8, y);
        }"""
    written(tmp_path / "other.cpp", "float elsewhere() { return 5; }")
    counter = written(tmp_path / "nvcc", f'#!/bin/sh\necho "$@" >> {tmp_path}/log\nexec {shutil.which("nvcc")} "$@"')
    counter.chmod(0o700)
    settings = {"flags": [tmp_path / "other.cpp"], "init": "started = 7;", "compiler": counter}
    kernel = tt.CudaLauncher(written(tmp_path / "k.cu", source), "fill<ITEMS>", **settings)
    space = {"ITEMS": [2, 3], "T": ["double"], "first": [10, 11], "shape": [(1, 4)]}
    problem = problem_of(tt.Job(kernel, tt.Space(space), arguments={"y": tt.Out(np.zeros(8)), "x": 0.5}))
    (workload,), configs = problem.job.workloads, list(problem.job.space)

    built = [problem.backend.build(configs[index], workload, HOPPER) for index in (0, 3)]

    y, first, x = np.zeros(8), ctypes.c_longlong(11), ctypes.c_double(0.5)
    places = {"first": ctypes.addressof(first), "y": y.ctypes.data, "x": ctypes.addressof(x)}
    passed = [places.get(name) for name, _ in problem.backend.launch(configs[3], workload)]
    library = load(built[1])
    for arguments in (None, (ctypes.c_void_p * len(passed))(*passed)):
        library.truetune_run(arguments, None, ctypes.c_size_t(0))
    assert y.tolist() == [3, 8, 11, 4, 0.5, 9, 5, 7]
    assert len({problem.build_key(config, workload) for config in configs}) == 2
    assert (tmp_path / "log").read_text().count("part1.cpp ") == 1
    assert built[0].usage["registers"] > 0
    assert problem.backend.notices == []


@needs_nvcc
def test_a_dry_run_builds_a_file_with_main_and_driver_calls_once():
    found = preview(ways_job(WAYS), Options(jobs=1), "sm_90")

    assert (found.size, found.builds, found.failures) == (13, 1, [])


@needs_nvcc
def test_a_library_that_is_not_named_fails_the_build_and_an_outside_header_is_watched(tmp_path, monkeypatch):
    header = written(tmp_path / "system/factor.h", "#define FACTOR 2")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-I{header.parent}")
    source = "#include <factor.h>\nint elsewhere();\nvoid f(float *y, const float *x, int n) { elsewhere(); }"
    problem = problem_of(doubling_job(tt.CudaLauncher(written(tmp_path / "own/k.cu", source), "f"), {"n_": [1]}))
    before = problem.backend.fingerprint()

    failure = problem.backend.build(Config(n_=1), problem.job.workloads[0], HOPPER)
    header.write_text("#define FACTOR 3")

    assert failure.status == "build_failed" and "undefined reference to `elsewhere()'" in failure.detail
    assert problem.backend.fingerprint() != before


@pytest.mark.parametrize(
    ("space", "arguments", "message"),
    [
        ({"way": [0]}, doubling(), "takes 4 arguments .* but the job gives 3"),
        ({"way": [0], "cycles": [2**40]}, doubling(), "does not fit the kernel's int32"),
        ({"way": [0.5], "cycles": [0]}, doubling(), "has the value 0.5, but it is passed as int way"),
        ({"way": [0], "cycles": [0]}, doubling() | {"x": tt.Constant(np.zeros(4, "f"))}, "takes no tt.Constant"),
    ],
)
def test_a_call_that_cannot_be_made_is_refused(space, arguments, message):
    with pytest.raises(tt.InputError, match=message):
        problem_of(tt.Job(tt.CudaLauncher(KERNELS / "launchers.cu", "twice"), tt.Space(space), arguments=arguments))


def test_nvcc_comes_from_a_wheel_and_is_asked_for_when_there_is_none(tmp_path, monkeypatch):
    wheel = written(tmp_path / "nvidia/cu13/bin/nvcc", "#!/bin/sh")
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda path: which(path) if Path(path).is_relative_to(tmp_path) else None)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.delenv("CUDACXX", raising=False)

    with pytest.raises(tt.InputError, match=r"nvcc was not found.*truetune\[nvcc\]"):
        problem_of(ways_job(["plain"]))
    wheel.chmod(0o700)
    assert nvcc.find_nvcc() == str(wheel)


@gpu
@needs_nvcc
def test_every_way_to_go_wrong_gets_its_status():
    result = tt.tune(ways_job([way for way in WAYS if not way.startswith("keeps")]))

    trials = {WAYS[trial.config["way"]]: trial for trial in result.trials}
    failed = dict.fromkeys(["ignores", "clears", "exits", "driver", "returns", "throws"], "launch_failed")
    others = {"plain": "ok", "side_stream": "ok", "faults": "crashed", "half": "unwritten", "quits": "crashed"}
    assert {way: trial.status for way, trial in trials.items()} == failed | others, trials
    assert "cudaErrorInvalid" in trials["exits"].detail and "no such way" in trials["throws"].detail
    assert result.verified == "reference" and "a fresh process" in result.checked


@gpu
@needs_nvcc
def test_a_launcher_that_keeps_its_first_pointer_is_never_picked():
    result = tt.tune(ways_job(["keeps_pointer"]))

    assert (result.best, result.trials[0].status) == (None, "wrong")


@gpu
@needs_nvcc
def test_with_keeps_addresses_a_kept_pointer_passes_but_a_kept_answer_does_not():
    result = tt.tune(ways_job(["keeps_pointer", "keeps_answer"], cycles=[100_000], keeps_addresses=True))

    assert statuses(result, "way") == {WAYS.index("keeps_pointer"): "ok", WAYS.index("keeps_answer"): "wrong"}
    assert result.verified == "reference" and any("the arrays stay where" in each for each in result.warnings)


@gpu
@needs_nvcc
def test_work_on_another_stream_is_timed():
    result = tt.tune(ways_job(["plain", "side_stream"], cycles=[400_000, 0]))

    times = {(WAYS[each.config["way"]], each.config["cycles"]): min(each.times.values()) for each in result.trials}
    assert times["side_stream", 400_000] > 150e-6, times
    assert (result.verdict, result.best["cycles"]) == ("faster", 0)
    assert not [each for each in result.warnings if "waits for the device" in each]


@gpu
@needs_nvcc
def test_a_launcher_may_call_cublas_and_wait_for_the_device(tmp_path):
    source = """
        #include <cublas_v2.h>
        cublasHandle_t handle;
        void twice(float *y, const float *x, int n) {
          const float factor = FACTOR;
          cublasScopy(handle, n, x, 1, y, 1);
          cublasSscal(handle, n, &factor, y, 1);
          cudaDeviceSynchronize();
        }"""
    kernel = tt.CudaLauncher(
        written(tmp_path / "k.cu", source), "twice", flags="-lcublas", init="cublasCreate(&handle)"
    )

    result = tt.tune(doubling_job(kernel, {"FACTOR": [2, 3]}))

    assert statuses(result, "FACTOR") == {2: "ok", 3: "wrong"}, result.trials
    assert any("all configs were timed by the clock" in each for each in result.warnings)


@gpu
@needs_nvcc
def test_the_example_gives_a_verified_pick(tmp_path):
    result = cli_json("tune", EXAMPLES / "launcher/job.py", "--budget", 4, "--seed", 0, cwd=tmp_path)

    assert ({trial["status"] for trial in result["trials"]}, result["verified"]) == ({"ok"}, "reference")
