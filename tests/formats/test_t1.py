"""T1 jobs, and the limits on their expressions."""

import json

import numpy as np
import pytest
from jobs import KERNELS, written
from stores import run

import truetune as tt
from truetune.formats import t1
from truetune.formats.t1_arguments import Arguments
from truetune.space.expression import Expression

SCALE = """
    __constant__ float factors[2];
    __global__ void scale(float *y, const float *x, const float *unused, int n) {
      static_assert(kernel_tuner && block_size_y == 1, "");
      static_assert(grid_size_x == 999 / (block_size_x * tile) + 1, "");
      #pragma unroll loop_unroll_factor_i
      for (int k = 0; k < tile - short_by; k++) {
        int i = (blockIdx.x * tile + k) * block_size_x + threadIdx.x;
        if (i < n) y[i] = factors[1] * x[i];
      }
    }
"""


def vector(name, access, **more):
    return {
        "Name": name,
        "Type": "float",
        "MemoryType": "Vector",
        "AccessType": access,
        "Size": "ProblemSize[0]",
    } | more


def document(parameters, **kernel):
    listed = [{"Name": name, "Type": "int", "Values": text, "Default": default} for name, text, default in parameters]
    arguments = [
        vector("y", "WriteOnly", FillType="Constant", FillValue=0),
        vector("x", "ReadOnly", FillType="Random"),
        {"Name": "n", "Type": "int32", "MemoryType": "Scalar", "FillValue": 1000},
    ]
    return {
        "ConfigurationSpace": {"TuningParameters": listed},
        "KernelSpecification": {"ProblemSize": [1000], "Arguments": arguments} | kernel,
    }


def c_job(values="[0] + list(range(7, 10))"):
    return document([("MODE", values, 0)], Language="C", KernelName="twice", KernelFile=str(KERNELS / "faults.c"))


def cuda_job(folder):
    pytest.importorskip("cuda.bindings")
    written(folder / "scale.cu", SCALE)
    parameters = [("block_size_x", "[64, 2048]", 64), ("tile", "[2]", 2), ("short_by", "[0, 1]", 0)]
    parameters.append(("loop_unroll_factor_i", "[0, 2]", 2))
    job = document(parameters, Language="CUDA", KernelName="scale", KernelFile="scale.cu")
    kernel = job["KernelSpecification"]
    kernel |= {
        "LocalSize": {"X": "block_size_x"},
        "GridDivX": ["block_size_x", "tile"],
        "CompilerOptions": ["-std=c++11", ""],
    }
    kernel["Arguments"].insert(2, vector("factors", "ReadOnly", MemType="Constant", Size="max(tile)", FillValue=3))
    return job


def tune(folder, job, *flags):
    (folder / "job.json").write_text(json.dumps(job), encoding="utf-8-sig")
    return run("tune", folder / "job.json", "--db", folder / "t.db", "--json", *flags)


def statuses(done, name):
    assert done.exit_code == 0, done.output
    return {trial["config"][name]: trial["status"] for trial in json.loads(done.stdout)["trials"]}


def test_a_t1_job_is_tuned_with_its_outputs_checked_and_can_be_checked_later(tmp_path):
    job = c_job()
    job["ConfigurationSpace"]["Conditions"] = [{"Expression": "MODE / 2 != 4", "Parameters": ["wrong"]}]

    assert statuses(tune(tmp_path, job), "MODE") == {0: "ok", 7: "wrong", 9: "out_of_bounds"}
    assert run("check", tmp_path / "job.json", "--db", tmp_path / "t.db").exit_code == 0


def test_reference_arguments_overrule_the_default_within_their_threshold(tmp_path):
    job = c_job("[7, 0, 8]")
    job["ConfigurationSpace"]["TuningParameters"][0]["Default"] = ["7"]
    np.arange(1000, dtype=np.float32).tofile(tmp_path / "x.bin")
    kernel = job["KernelSpecification"]
    kernel["Arguments"][1] |= {"FillType": "BinaryRaw", "DataSource": "x.bin"}
    kernel["ReferenceArguments"] = [
        {"TargetName": "y", "FillType": "Generator", "DataSource": "2 * i", "ValidationThreshold": 0.1}
    ]

    assert statuses(tune(tmp_path, job), "MODE") == {7: "wrong", 0: "ok", 8: "ok"}


def test_the_files_budget_holds_unless_a_flag_gives_one(tmp_path):
    job = c_job() | {"Budget": [{"Type": "ConfigurationFraction", "BudgetValue": 0.25}]}

    assert len(statuses(tune(tmp_path, job), "MODE")) == 1
    assert len(statuses(tune(tmp_path, job, "--budget", 2), "MODE")) == 2


def test_a_cuda_job_builds_with_kernel_tuners_macros_and_is_screened(tmp_path):
    done = tune(tmp_path, cuda_job(tmp_path), "--dry-run", "--arch", "sm_90")

    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout).items() >= {"size": 8, "screened": 4, "failures": [], "warnings": []}.items()


@pytest.mark.gpu
def test_a_cuda_job_runs(tmp_path):
    job = cuda_job(tmp_path)
    job["ConfigurationSpace"]["Conditions"] = [{"Expression": "block_size_x == 64"}]

    assert statuses(tune(tmp_path, job), "short_by") == {0: "ok", 1: "wrong"}


@pytest.mark.parametrize(
    ("language", "kind", "blocks"),
    [
        ("OpenCL", "CUDA", 1000),
        ("CUDA", "OpenCL", 16),
        ("CUDA", "opencl", 16),
        ("CUDA", None, 1000),
        ("OpenCL", None, 16),
    ],
)
def test_without_a_problem_size_the_global_size_counts_blocks_or_threads(language, kind, blocks):
    kernel = {
        "LocalSize": {"X": "B"},
        "GlobalSize": {"X": "1000", "Y": 2},
        "GlobalSizeType": kind,
        "Language": language,
    }

    grid, block = t1.launch_of(kernel, tt.Space({"B": [64]}))

    assert (grid(B=64), block(B=64)) == ((blocks, 2, 1), (64, 1, 1))
    with pytest.raises(tt.InputError, match=r"GlobalSizeType is .* Did you mean OpenCL"):
        t1.launch_of(kernel | {"GlobalSizeType": "OpnCL"}, tt.Space({"B": [64]}))


@pytest.mark.parametrize(
    ("kind", "end", "least", "most"),
    [("float", 50, 0, 50), ("double", -2.0, -2, 0), ("half", 8, 0, 8), ("int32", 300.0, 0, 299), ("bool", 1, 0, 1)],
)
def test_random_values_span_from_zero_to_the_fill_value_and_a_scalar_takes_that_itself(
    tmp_path, kind, end, least, most
):
    array = vector("x", "ReadOnly", Type=kind, Size=10_000, FillType="Random", FillValue=end, RandomSeed=3.0)
    kernel = {"Arguments": [array, array | {"Name": "s", "MemoryType": "Scalar"}]}

    x, scalar = Arguments(kernel, tt.Space({}), tmp_path).values.values()

    assert (float(x.min()), float(x.max())) == pytest.approx((least, most), abs=0.05)
    assert (scalar, scalar.dtype) == (end, x.dtype)


def test_real_jobs_give_their_spaces_and_launches(shared):
    files = {
        name: t1.read_t1(shared / "peer-files" / f"{name}_milo.t1.json") for name in ("convolution", "gemm", "hotspot")
    }
    (convolution, _), (gemm, _), (hotspot, warnings) = map(t1.space_of, files.values())
    grid, _ = t1.launch_of(files["convolution"][t1.KERNEL], convolution)

    assert (convolution.size, gemm.default["GEMMK"]) == (4362, 0)
    assert grid(**convolution.default | {"block_size_x": 48, "tile_size_y": 2}) == (86, 128, 1)
    assert (len(hotspot.parameters["block_size_x"]), hotspot.parameters["block_size_y"]) == (37, (1, 2, 4, 8, 16, 32))
    assert hotspot.default is None
    assert "breaks" in warnings[0]


@pytest.mark.parametrize(
    ("path", "value", "said"),
    [
        (("Language",), "Vulkan", "only CUDA, OpenCL, C"),
        (("KernelFile",), "gone.c", "KernelFile gone.c"),
        (("KernelFile",), "long" * 100, "is not beside the job"),
        (("KernelName",), None, "has no KernelName"),
        (("Arguments", 0, "Size"), "10**12", "more than 16 GiB"),
        (("Arguments", 0, "Size"), "ProblemSize[3]", "Size of y"),
        (("Arguments", 0, "Size"), "max(MOED)", "Did you mean MODE?"),
        (("Arguments", 0, "Type"), "custom", "Type of the argument y"),
        (("Arguments", 1, "FillType"), "Script", "FillType of the argument x"),
        (("Arguments", 2, "FillValue"), 2**40, "do not fit int32"),
        (("Arguments", 2), [], "argument 3 must be an object"),
    ],
)
def test_a_bad_job_is_refused_with_its_cause(tmp_path, path, value, said):
    job = c_job()
    parent = job["KernelSpecification"]
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value

    done = tune(tmp_path, job)

    assert done.exit_code == 2
    assert "job.json: " in done.stderr
    assert said in done.stderr


@pytest.mark.parametrize(
    "values",
    [
        "__import__('pathlib').Path('ran').touch()",
        "[open('ran', 'w') for i in [1]]",
        "().__class__.__bases__",
        "[(lambda: 1)()]",
        "list(range(10**12))",
        "[0] * 10**12",
        "[9**9**9]",
        "[1 for a in range(9999) for b in range(9999) for c in range(9999) if 0]",
        "[sum(range(10**6)) for a in range(10**5)]",
        "[x * x for x in " * 40 + "[3]" + "]" * 40,
        "[x + x for x in " * 40 + "['a']" + "]" * 40,
        "[[x, x] for x in " * 40 + "[1]" + "]" * 40,
        "-" * 5000 + "1",
        "1," * 6000,
    ],
    ids=range(14),
)
def test_an_expression_can_neither_run_code_nor_run_away(tmp_path, monkeypatch, values):
    monkeypatch.chdir(tmp_path)

    done = tune(tmp_path, c_job(values))

    assert done.exit_code == 2
    assert "Values of MODE" in done.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[a * b for a in range(1, n) for b in range(a) if b]", (2, 3, 6)),
        ("[n for n in range(n)] + [n]", (0, 1, 2, 3, 4)),
        ("max(2**i for i in range(n)) + len([1, 2]) + [5, 6][-1]", 16),
        ("n in range(0, 64, 4)", True),
    ],
)
def test_lists_and_comprehensions_mean_what_they_do_in_python(text, value):
    assert (Expression(text)({"n": 4}), Expression(text).names) == (value, {"n"})
