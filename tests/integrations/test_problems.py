"""`truetune compare` on the problems of SOL-ExecBench, FlashInfer and GPU MODE."""

import json
import math
import shutil
import sysconfig
from pathlib import Path

import pytest
from problem_files import DEFINITION, in_a_trace, solution, workload, write_json, write_task
from stores import run

from truetune.formats.problems.definition import definition_from
from truetune.formats.problems.workloads import ErrorLimits, Project, workload_from

torch = pytest.importorskip("torch")

from truetune.integrations.problems.inputs import inputs_of  # noqa: E402
from truetune.integrations.problems.matching import matched  # noqa: E402

FILLS = """
def run(x, bias, scale, y, sums):
    y.copy_(x * scale + bias)
    sums.copy_(y.sum(-1))
    {then}
"""
IN_C = """
#include <Python.h>
#include "outside.h"

static float* floats(PyObject* tensor) { return (float*)PyLong_AsVoidPtr(PyObject_CallMethod(tensor, "data_ptr", 0)); }
static PyObject* run(PyObject*, PyObject* given) {
    PyObject *x, *bias, *y, *sums;
    float scale;
    if (!PyArg_ParseTuple(given, "OOfOO", &x, &bias, &scale, &y, &sums)) return 0;
    float *from = floats(x), *added = floats(bias), *to = floats(y), *totals = floats(sums);
    for (int row = 0; row < PyObject_Length(x); row++)
        for (int i = 0; i < WIDTH; i++) totals[row] += to[row * 200 + i] = from[row * 200 + i] * scale + added[i];
    Py_RETURN_NONE;
}
static PyMethodDef methods[] = {{"run", run, METH_VARARGS}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "affine", 0, -1, methods};
#define JOINED(a, b) a##b
#define START(name) JOINED(PyInit_, name)
PyMODINIT_FUNC START(TORCH_EXTENSION_NAME)() { return PyModule_Create(&module); }
"""
IN_CUDA = """
#include <torch/extension.h>

__global__ void affine(const float* x, const float* bias, float scale, float* y, float* sums) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    atomicAdd(sums + blockIdx.x, y[at] = x[at] * scale + bias[threadIdx.x]);
}
void run(at::Tensor x, at::Tensor bias, float scale, at::Tensor y, at::Tensor sums) {
    affine<<<x.size(0), x.size(1)>>>(
        x.data_ptr<float>(), bias.data_ptr<float>(), scale, y.data_ptr<float>(), sums.data_ptr<float>());
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("run", &run); }
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(Path("definition.json"), DEFINITION)
    write_json(Path("workload.jsonl"), workload())


def judged(document, *flags):
    done = run("compare", "definition.json", write_json(Path("solution.json"), document), *flags)
    assert done.stdout, done.stderr
    return done, [json.loads(line) for line in done.stdout.splitlines()]


def test_a_solution_within_its_problems_tolerance_passes_and_is_told_that_ours_would_refuse_it():
    done, (result,) = judged(solution({"kernel.py": FILLS.format(then="y[0, 0] = 9")}), "--json")  # 1 of 600

    assert (done.exit_code, result["verified"]) == (0, "reference")
    assert result["default_checks"]["passes"] is False
    assert "1 of 600 elements of y differ, starting at y[0, 0]" in result["default_checks"]["detail"]
    assert "truetune's would refuse it" in done.stderr


def test_each_workload_gets_a_trace_by_its_own_tolerance():
    strict = {"max_atol": 1e-3, "max_rtol": 0, "required_matched_ratio": 1}
    lines = (
        workload(2, tolerance={"max_atol": 0.1}),
        workload(2, uuid="strict", tolerance=strict),
        *map(workload, (4, 5, 6)),
    )
    write_json(Path("other.jsonl"), *lines)
    source = """
def run(x, bias, scale):
    y = x * scale + bias
    return {2: y + 1 / 64, 4: y.double(), 5: y[1:], 6: y / 0}[len(x)], y.sum(-1)
"""

    flags = "--workloads", "other.jsonl", "--format", "trace"
    done, traces = judged(solution({"kernel.py": source}, destination_passing_style=False), *flags)

    evaluations = {each["workload"]["uuid"]: each["evaluation"] for each in traces}
    assert done.exit_code == 1 and {(each["definition"], each["solution"]) for each in traces} == {("affine", "mine")}
    assert {uuid: each["status"] for uuid, each in evaluations.items()} == {
        "rows-2": "PASSED",
        "strict": "INCORRECT_NUMERICAL",
        "rows-4": "INCORRECT_DTYPE",
        "rows-5": "INCORRECT_SHAPE",
        "rows-6": "INCORRECT_NUMERICAL",
    }
    for uuid in ("rows-2", "strict"):
        assert evaluations[uuid]["correctness"]["max_absolute_error"] == pytest.approx(1 / 64, rel=1e-3)
    assert evaluations["rows-6"]["correctness"]["has_inf"] and evaluations["rows-4"]["correctness"] is None
    assert [uuid for uuid, each in evaluations.items() if each["performance"]] == ["rows-2"]
    assert min(evaluations["rows-2"]["performance"].values()) > 0


def test_a_flashinfer_trace_set_is_read_in_place_with_its_tensors_and_packages():
    save_file = pytest.importorskip("safetensors.torch").save_file
    stored = {"bias": {"type": "safetensors", "path": "./blob/b.safetensors", "tensor_key": "b"}}
    Path("set/blob").mkdir(parents=True)
    save_file({"b": torch.arange(200.0)}, "set/blob/b.safetensors")
    definition = write_json(Path("set/definitions/elementwise/affine.json"), DEFINITION)
    write_json(Path("set/workloads/elementwise/affine.jsonl"), in_a_trace(workload(inputs=stored)))
    source = (
        "from .lib.steps import run as steps\n\ndef run(*given):\n    assert given[1].max() > 50\n    steps(*given)"
    )
    sources = {"main.py": source, "lib/steps.py": FILLS.format(then="")}
    write_json(Path("solution.json"), solution(sources, "main.py::run", language="python"))

    done = run("compare", definition, "solution.json", "--json")

    result = json.loads(done.stdout)
    assert done.exit_code == 0 and result["default_checks"] == {"passes": True, "detail": ""}, done.stdout


def test_a_solution_that_remembers_its_answer_is_wrong_whatever_the_tolerance():
    body = "kept.append(x * scale + bias); return kept[0] + 0, kept[0].sum(-1)"
    Path("mine.py").write_text(f"kept = []\ndef run(x, bias, scale): {body}")

    done = run("compare", "definition.json", "mine.py:run")

    assert done.exit_code == 1 and "wrong" in done.stdout


def test_a_solution_that_cannot_be_imported_has_a_compile_error_that_names_its_own_file():
    done, (trace,) = judged(solution({"kernel.py": "import math\nmath.tile"}), "--format", "trace")

    assert (done.exit_code, trace["evaluation"]["status"]) == (1, "COMPILE_ERROR")
    assert trace["evaluation"]["log"].endswith("no attribute 'tile' (kernel.py, line 2)")


@pytest.mark.skipif(not shutil.which("ninja"), reason="needs ninja")
@pytest.mark.skipif(not Path(sysconfig.get_path("include"), "Python.h").exists(), reason="needs Python's headers")
def test_a_solution_in_cpp_is_built_again_when_a_header_outside_it_changes(tmp_path):
    options = {"cflags": [f"-I{tmp_path}"]}
    document = solution({"main.cpp": IN_C}, "main.cpp::run", languages=["cuda_cpp"], compile_options=options)
    if torch.cuda.is_available():
        pytest.skip("its tensors would be on the GPU")

    Path("outside.h").write_text("#define WIDTH 200")
    right, _ = judged(document, "--json", "--tolerance", "1e-4")
    Path("outside.h").write_text("#error no width")
    _, (trace,) = judged(document, "--format", "trace")

    assert right.exit_code == 0, right.stdout
    assert trace["evaluation"]["status"] == "COMPILE_ERROR" and "#error no width" in trace["evaluation"]["log"]


@pytest.mark.gpu
def test_a_solution_in_cuda_is_built_and_passes():
    done, (result,) = judged(solution({"kernel.cu": IN_CUDA}, "kernel.cu::run", languages=["cuda_cpp"]), "--json")

    assert done.exit_code == 0 and result["default_checks"]["passes"], done.stdout


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ("output.copy_(x.cumsum(0))", 0, "by the problem's check and by ours"),
        ("output.copy_(x.cumsum(0) + len(x) % 2)", 1, "on test=0 size=37, the task's check fails: off by over 1e-3"),
    ],
)
def test_a_gpu_mode_submission_is_judged_by_its_tasks_check_on_benchmarks_and_tests(tmp_path, body, status, said):
    pytest.importorskip("yaml")
    Path("mine.py").write_text(f"import checks\ndef custom_kernel(data):\n    x, output = data\n    return {body}")

    done = run("compare", write_task(tmp_path), "mine.py")

    assert done.exit_code == status and said in done.stdout, done.output


def test_a_tasks_check_may_answer_with_a_tensor_that_is_true_for_a_pass(tmp_path):
    pytest.importorskip("yaml")
    task = write_task(tmp_path)
    Path("common.py").write_text("def close(got, want):\n    return ((got - want).abs() <= 1e-3).all()")
    Path("mine.py").write_text("custom_kernel = lambda data: data[0].cumsum(0) + 1")

    done = run("compare", task, "mine.py")

    assert done.exit_code == 1 and "the task's check fails" in done.stdout, done.output


def test_a_blank_CXX_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("CXX", "")
    write_json(Path("solution.json"), solution({"main.cpp": ""}, "main.cpp::run", languages=["cuda_cpp"]))

    done = run("compare", "definition.json", "solution.json")

    assert done.exit_code == 2 and "CXX is set, but names no compiler" in done.stderr


@pytest.mark.parametrize(
    ("changes", "flags", "said"),
    [
        ({"definition": "other"}, [], "solution.json: it solves other, not affine."),
        ({}, ["--backward"], "--backward does not go with definition.json"),
        ({}, ["--format", "trace", "--tolerance", "0.1"], "does not go with --tolerance"),
        ({}, ["--workloads", "none.jsonl"], "none.jsonl: cannot be read"),
    ],
)
def test_what_does_not_fit_the_problem_is_an_error(changes, flags, said):
    write_json(Path("solution.json"), solution({"kernel.py": "def run(): ..."}) | changes)

    done = run("compare", "definition.json", "solution.json", *flags)

    assert done.exit_code == 2 and said in done.stderr


@pytest.mark.parametrize(
    ("got", "want", "limits", "passes_sol", "passes_flashinfer"),
    [
        ([1.015], [1.0], ErrorLimits(), True, False),  # one adds the two tolerances, and the other takes the larger
        ([0.0], [0.001], ErrorLimits(), False, True),
        ([1.0, 5.0], [1.0, 1.0], ErrorLimits(matched_share=0.5), True, True),
        ([1.0, 5.0], [1.0, 1.0], ErrorLimits(matched_share=0.5, cap=3), False, False),
        ([1.0, math.nan], [1.0, 1.0], ErrorLimits(matched_share=0.5), False, False),
        ([1.0, -math.inf], [1.0, -math.inf], ErrorLimits(), False, False),
        ([1.0, -math.inf], [1.0, -math.inf], ErrorLimits(allows_negative_infinity=True), True, True),
        ([1.0, -math.inf], [1.0, 0.0], ErrorLimits(matched_share=0.5, allows_negative_infinity=True), False, False),
    ],
)
def test_outputs_are_matched_as_each_project_does(got, want, limits, passes_sol, passes_flashinfer):
    judgements = [matched("y", torch.tensor(got), torch.tensor(want), limits, each) for each in Project]

    assert [not each.objection for each in judgements] == [passes_sol, passes_flashinfer]


def test_only_sol_execbench_draws_an_input_as_its_name_suggests():
    names = "q_norm_weight", "up_proj", "causal_mask", "rstd", "A_log"
    inputs = {name: {"shape": ["width", "width"], "dtype": "float32"} for name in names}
    definition = definition_from(DEFINITION | {"inputs": inputs})
    lines = workload(inputs={}), in_a_trace(workload(inputs={}))
    torch.manual_seed(0)

    sol, flashinfer = (inputs_of(definition, workload_from(each, definition, Path()), None) for each in lines)

    assert sol["q_norm_weight"].eq(1).all() and sol["up_proj"].std().item() == pytest.approx(200**-0.5, rel=0.05)
    assert sol["causal_mask"].tril().eq(0).all() and sol["causal_mask"][0, 1] < -1e38
    assert sol["rstd"].min() >= 0.1 and sol["A_log"].max() <= -1
    assert [round(each.std().item(), 1) for each in flashinfer.values()] == [1.0] * len(names)
